import random

from warmstart.base.watch import AttributeWatch, Watch


def test_any_one_edit_to_any_container_is_noticed():
    chance = random.Random(0)
    for _ in range(200):
        same = object()  # so that only the lengths tell most edits apart
        lists = [[same] * chance.randrange(3) for _ in range(chance.randint(1, 4))]
        watch, edited = Watch(lists), chance.choice(lists)
        assert not watch.changed()
        start = chance.randint(0, len(edited))
        removed = chance.randint(0, len(edited) - start)
        edited[start : start + removed] = chance.choice([[object()], [] if removed else [same]])
        assert watch.changed()


def test_item_that_moves_to_the_next_list_is_noticed():
    first, second = [1, 2], [3]
    watch = Watch([first, second])
    second.insert(0, first.pop())
    assert watch.changed()


def test_change_is_not_forgotten_when_more_is_added():
    watch = Watch([table := {"gain": 1.0}])
    table["gain"] = 2.0
    watch.add([["another"]])
    assert watch.changed()


def test_variable_that_is_deleted_from_a_closure_is_a_change():
    gain = 2.0
    watch = Watch([function := lambda: gain])
    assert not watch.changed()
    del function.__closure__[0].cell_contents
    assert watch.changed()


def test_new_attribute_shows_although_an_ignored_one_went():
    class Layer:
        pass

    layer = Layer()
    layer.prefetched, layer.width = True, 4
    watch = AttributeWatch({layer: ["width"]}, lambda name: name == "prefetched")
    del layer.prefetched
    layer.forward = print
    assert watch.changed()
