"""Several sizes of one model in one repository."""

import json

import pytest

import headshear as hs

from hub_server import USER, serving
from llama_cpp import QUICK, save_gguf_model
from support import cli

REPO = f"{USER}/Tiny-GGUF"
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    source, other = save_gguf_model(folder / "my-secret"), save_gguf_model(folder / "other", seed=1)
    for model, name, bits in [(source, "ladder", "4.5,8.5"), (source, "later", "6"), (other, "stranger", "6")]:
        cli("compress", model, "--bits", bits, "--types", "Q4_0,Q8_0", *QUICK, "-o", folder / name)
    return folder


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "home") as hub:
        yield hub


def weights(hub):
    return sorted(name for name in hub.repositories[REPO].files() if name.endswith(".gguf"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_later_size_joins_the_repository_and_its_card(overwrite, made, hub):
    hs.publish(made / "ladder", REPO)
    repository, first = hub.repositories[REPO], weights(hub)
    assert first == ["Tiny-4.50bpw-IQ4_XS.gguf", "Tiny-8.50bpw-Q8_0.gguf"]
    repository.commit(repository.files() | {"README.md": repository.files()["README.md"] + b"\nMy own words.\n"})
    assert hs.publish(made / "later", REPO, overwrite=overwrite).deleted == []
    held, card = repository.files(), repository.files()["README.md"].decode()
    assert len(weights(hub)) == 3
    assert [size["file"] for size in json.loads(held["results.json"])["sizes"]] == weights(hub)
    assert all(f"| {name} |" in card for name in weights(hub))
    assert ("My own words." in card) != overwrite
    best = held["Modelfile"].decode().split()[1].removeprefix("./")
    tag = best.removesuffix(".gguf").rpartition("-")[2]
    lines = (
        f"Take {best}",
        f"llama-cli -hf {REPO}:{tag} ",
        f"llama-server -hf {REPO}:{tag} ",
        f"ollama run hf.co/{REPO}:{tag}",
    )
    assert all(line in card for line in lines)
    assert "hf download" not in card
    assert not any(b"my-secret" in content for content in held.values())
    assert hs.publish(made / "later", REPO).uploaded == []


def test_another_models_sizes_are_never_mixed_in(made, hub):
    hs.publish(made / "ladder", REPO)
    with pytest.raises(hs.InputError, match="Pass --overwrite"):
        hs.publish(made / "stranger", REPO)
    hs.publish(made / "stranger", REPO, overwrite=True)
    assert len(weights(hub)) == 1


def test_a_branch_is_downloaded_first(made, hub):
    hs.publish(made / "later", REPO, revision="v2")
    card = hub.repositories[REPO].files("v2")["README.md"].decode()
    assert f"hf download {REPO} --revision v2 --local-dir Tiny-GGUF\nllama-cli -m Tiny-GGUF/Tiny-" in card
