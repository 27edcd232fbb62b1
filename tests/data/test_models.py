import plugins
import pytest
import torch

import unswayed as us
from unswayed.models.weights import load_weights


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("mlp", (1, 28, 28), 79_510),
        ("small-cnn", (1, 28, 28), 312_202),
        ("VGG11", (3, 32, 32), 9_228_362),
        ("ResNet-18", (3, 32, 32), 11_173_962),
        ("PreActResNet-18", (3, 32, 32), 11_172_170),
        ("WRN-34-10", (3, 32, 32), 46_160_474),
    ],
)
def test_built_in_models_have_their_known_sizes(name, shape, weights):
    with torch.device("meta"):
        model = us.make_model(name, shape, 10)
        assert model(torch.empty(2, *shape)).shape == (2, 10)
    assert sum(weight.numel() for weight in model.parameters()) == weights


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
@pytest.mark.parametrize("container", [None, "state_dict"])
def test_weights_load_whatever_wrapped_them(tmp_path, prefix, container):
    source, target = plugins.tiny(), plugins.tiny()
    state = {prefix + key: value for key, value in source.state_dict().items()}
    torch.save({container: state, "epoch": 3} if container else state, tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    assert target[1].weight.equal(source[1].weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (plugins.tiny(), "pickled objects"),
        (plugins.tiny(3).state_dict(), "other shapes"),
        ({"1.bias": torch.zeros(10)}, "lacks"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(us.UnswayedError, match=message):
        load_weights(plugins.tiny(), tmp_path / "w.pt")
