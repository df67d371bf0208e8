"""A 16-bit model that Compile Model converts to int8."""

from plugin.nodes.attach import sampler
from plugin.nodes.comfyui.services import services
from support.comfyui.workflows import error
from support.simulated import interpreted
from warmstart.base.options import Options
from warmstart.weights import narrowing


def test_loras_take_effect_whether_or_not_the_copies_fit(jobs, card, tmp_path, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_SIDE", 16)
    monkeypatch.setattr(services, "_engine", interpreted.engine(tmp_path, monkeypatch))
    eager = {strength: jobs.eager(strength) for strength in (0.0, 1.0)}

    def run(strength):
        model = sampler.attach(
            jobs.model(strength, compiled=False), Options(precision="int8"), None
        )
        result = jobs.run(model)
        assert result.counted["eager_calls"] == 0 < result.counted["compiled_calls"]
        assert jobs.report["int8_layers"] == 2 * 8 + 2 * 2
        assert 1e-4 < error(result.latent, eager[strength]) < error(*eager.values()) / 3
        return result

    plain, with_lora = run(0.0), run(1.0)
    assert with_lora.counted["traces"] == 0 and run(0.0).latent.equal(plain.latent)
    assert 0 < jobs.report["copy_bytes"] < 2 * jobs.base.model_size()  # a CPU computes in 32 bits
    card.resize(0)
    assert run(0.0).latent.equal(plain.latent) and jobs.report["copy_bytes"] == 0
    run(1.0)
