import json

import pytest

from entrypoint.cli import main


@pytest.fixture
def plan(capsys):
    def plan(recipe, *settings):
        capsys.readouterr()
        assert main(["plan", "--json", f"--config={recipe}", *settings]) == 0
        return json.loads(capsys.readouterr().out)

    return plan
