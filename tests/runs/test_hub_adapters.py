"""An adapter and its base on the hub, through the hub's own library."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import fork_server
from tests.support.adapters import assert_same_logits, edit_adapter_config, write_adapter
from tests.support.command import Started
from tests.support.hub import serving_models
from tests.support.small import VOCAB

pytestmark = pytest.mark.slow


def test_a_hub_adapter_trains_on_and_plan_finds_it_in_either_cache(start, unbroken):
    def run(*arguments):
        return Started(arguments, env=hub).expect(0)

    def planned_vocabulary(*settings):
        asked.clear()
        said = run("plan", "--config=tiny", "--json", *settings)
        assert not asked
        return json.JSONDecoder().raw_decode(said[said.index("{") :])[0]["model"]["vocab_size"]

    assert main(["export", str(unbroken), "--out=base"]) == 0
    expected = write_adapter("adapter")
    edit_adapter_config("adapter", base_model_name_or_path="owner/model")
    asked = []
    with serving_models({"owner/model": Path("base"), "owner/adapter": Path("adapter")}, asked) as variables:
        hub = variables | {fork_server.ADDRESS: ""}  # The hub's library reads its variables as it is imported.
        settings = ["model.init_from=owner/adapter", "data.cache=cache"]
        start(*settings, "lora.rank=3", "train.max_steps=0", env=hub).expect(0)
        assert planned_vocabulary(*settings) == VOCAB

        Path("cache").rename("lost")
        run("export", "run", "--out=merged")  # It fetches the base into the library's own cache.
        assert planned_vocabulary("model.init_from=owner/model") == VOCAB
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), expected)
    assert main(["export", "run", "--adapter", "--out=continued"]) == 0
    assert json.loads(Path("continued/adapter_config.json").read_text())["base_model_name_or_path"] == "owner/model"
