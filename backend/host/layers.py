"""What a model's modules and their attributes mean to the host."""

from collections.abc import Collection, Mapping, Sequence

from torch import nn


class Layers:
    def is_bookkeeping(self, attribute: str) -> bool:
        """Whether a module attribute only says where weights are, not what is computed."""
        return False

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        """The part of that bookkeeping whose change means that `lend` would give other weights."""
        return ()

    def plain_layer(self, module: nn.Module) -> nn.Module:
        """The layer that does the same as `module`, given the weights that are lent for `module`.

        That is how an adapter around a layer is compiled without being taken out of the model.
        """
        return module

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        """Classes that differ only in that bookkeeping may have one class of twin, and one key."""
        return type(module)

    def twin_attributes(self, module: nn.Module) -> dict[str, object]:
        """What a weight-free twin of `module` needs in place of the bookkeeping."""
        return {}

    def traced_attribute(self, value: object) -> object:
        """What a trace gets for a function that a module holds: an equal one that it can follow."""
        return value

    def helper_attributes(self, helper: object) -> Mapping[str, object]:
        """What a key and a trace get of an object that a module calls, such as its processor."""
        return vars(helper)

    def needless_patches(self, module: nn.Module) -> Collection[str]:
        """Its replaced methods that a region does without, since `lend` does all that they do."""
        return ()

    def inner_forward(self, module: nn.Module) -> tuple[object, str] | None:
        """If the host's hooks wrap its `forward`: the object and the attribute that hold its own.

        A region then stands in there, and the hooks run around it.
        """
        return None

    def unsupported(self, module: nn.Module) -> str | None:
        """Why the weights of this one module cannot be lent, if so."""
        return None

    def is_opaque(self, module: nn.Module) -> bool:
        """Whether compiled code must call it instead of computing it.

        It maps one tensor to one of its `out_features`, or without those to one of the same shape.
        """
        return False

    def is_packed(self, module: nn.Module) -> bool:
        """Whether it is a linear layer whose weight is lent in a format that says what it does.

        Its own code is never traced. It has `in_features`, `out_features`, `weight` and `bias`.
        """
        return False

    def is_plain_linear(self, module: nn.Module) -> bool:
        """Whether it does no more than torch's, so that it may be given a packed weight."""
        return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward

    def stand_in_attributes(self) -> dict[str, object]:
        """What a twin needs on the module that stands for a packed or an opaque layer."""
        return {}
