import json

import pytest
from click.testing import CliRunner

from ckptmgr import Keep
from ckptmgr.cli.commands import main
from tests.helpers import Training

LOSSES = [5, 3, 1, 2, 4]


class Cli:
    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        self.stderr = result.stderr
        return result.stdout

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status), parse_constant=pytest.fail)

    def error(self, *arguments):
        assert self(*arguments, status=1) == ""
        (line,) = self.stderr.splitlines()
        return line


@pytest.fixture
def cli():
    return Cli()


def train(directory, **keywords):
    training, keep = Training(width=5000), Keep(metric="loss")
    with training.manager(directory, keep=keep, args={"lr": 0.1}, **keywords) as manager:
        for number, loss in enumerate(LOSSES):
            training.step()
            manager.save(number, metrics={"loss": loss})
    return training


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def bucket(s3, monkeypatch):
    """A folder on S3 that is reached as a shell reaches it."""
    variables = {
        "endpoint_url": "ENDPOINT_URL",
        "key": "ACCESS_KEY_ID",
        "secret": "SECRET_ACCESS_KEY",
    }
    for option, name in variables.items():
        monkeypatch.setenv(f"AWS_{name}", s3.options[option])
    return s3.url
