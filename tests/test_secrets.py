import shlex
import traceback
from pathlib import Path

import pytest

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager
from ckptmgr.secrets import mask_text, mask_words
from ckptmgr.storage.base import reporting

# Each `{}` stands for a secret.
WITH_SECRETS = [
    "s3://{}@bucket/data",
    "see https://{}@host.org:8080/a@b?part=1&X-Amz-Signature={} for more",
    "git+https://{}@github.com/team/repo.git@main",
    "jdbc:mysql://db:3306/x;password={}",
    "train.py --lr 1 --hf_token {} --epochs 2",
    "train.py --token={} --wandb-api-key\t{} --key {}",
    "train.py --password '{}' --secret=\"{}\" \\\n  --hub_token \\\n  {}",
    "HF_TOKEN={} AWS_SECRET_ACCESS_KEY={} python train.py +logger.api_key={} wandb.key={}",
    'bash -c "python train.py --token {}"',
    "srun --export=ALL,WANDB_API_KEY={} --wrap='train.py --token {}'",
    '--options {{"secret": "{}", "region": "eu"}}',
    "Namespace(hf_token='{}', lr=1)",
    "['train.py', '--hf_token', '{}']",
    "curl -H 'Authorization: Bearer {}'",
    "lr: 1\napi_key: {}\nhf_token = '{}'",
]
ORDINARY = [
    "hf://owner/model@revision/file",
    "s3://bucket/run@2/a:b",
    "https://host:8080/@user and http://[::1]:80/a@b",
    "docker://registry:5000/image@sha256:abc",
    "zip://a.txt::s3://bucket/x@y",
    "file:///C:/data@2 or C:/data:x@y or host:/data/me@work",
    "write to me@host.org, or see https://host.org",
    "train.py --max_tokens 5 --eos_token '</s>' --tokenizer gpt2 --sort_key loss --secretary Bob",
    "train.py --use_auth_token --lr 1 --token=False --no-secret a.txt --placeholder_token <toy>",
    "pass --token to log in, or --token $HF_TOKEN",
    "The secret: one token at a time. Enter password: here. Give key=value pairs.",
    "data/token=abc/part-0 register_token=4",
    '{"class_token": 1024, "secret": {"count": 5}}',
]


@pytest.mark.parametrize("template", WITH_SECRETS)
def test_only_the_secrets_in_a_text_are_masked(template):
    secret = "me:ab/cd" if "://{}" in template else "ab/cd+1"
    masked = mask_text(template.format(*[secret] * 5))
    assert masked == template.format(*["***"] * 5)
    assert mask_text(masked) == masked


@pytest.mark.parametrize("login", ["k:/ab", "k:12/ab/", "k:a@b/c", ":a/b", "token", "me@work:a'b"])
def test_a_login_may_hold_any_character(login):
    assert mask_text(f"s3://{login}@bucket/run") == "s3://***@bucket/run"


def test_a_well_known_token_needs_no_name():
    assert mask_text(f"hf auth login hf_{'aB' * 17} now") == "hf auth login *** now"


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_as_it_is(text):
    assert mask_text(text) == text
    assert mask_words(shlex.split(text)) == shlex.split(text)


def test_a_word_of_a_command_line_is_masked_whole():
    words = ["LOG.API_KEY", "x", "--token", "a b", "--password=a b", "--pwd", 1234, "--lr", 1]
    masked = ["LOG.API_KEY", "***", "--token", "***", "--password=***", "--pwd", "***", "--lr", 1]
    assert mask_words(words) == masked
    columns = ["token", "label", "next_token", "id", "password", "email"]
    assert mask_words(columns) == columns


def test_no_form_of_args_carries_a_secret_into_a_file(tmp_path):
    url = "s3://me:ab/hunter2@bucket/data"
    forms = [("--hf_token", "hunter2"), "--token=hunter2", Path(url), {url: 1}, {url}, url.encode()]
    path = CheckpointManager(tmp_path, args={"forms": forms}).save(0)
    assert b"hunter2" not in Path(path).read_bytes()
    assert ckptmgr.load(path)["args"]["forms"][0] == ("--hf_token", "***")


@pytest.mark.parametrize(
    ("location", "advice"),
    [
        ("s3://KEY:hunter2@bucket/run", "storage_options"),
        ("s3://KEY:hunter2/hunter2@bucket", "storage_options"),
        ("http://me:hunter2/hunter2@127.0.0.1/a.pth", "%2F"),
        ("nothing://me:hunter2@host/run", "fsspec"),
        (Path("s3://KEY:hunter2@bucket/run"), "lost a slash"),
    ],
)
def test_an_error_never_quotes_a_login(location, advice):
    for call in (ckptmgr.load, ckptmgr.list_checkpoints, CheckpointManager):
        with pytest.raises(CheckpointError, match=advice) as caught:
            call(location)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_store_that_quotes_a_password_does_not_get_it_out():
    url, error = "ssh://me:hunter%32@host/run", OSError("hunter2 is wrong")
    with pytest.raises(CheckpointError, match="is wrong") as caught, reporting("list", url):
        raise error
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_a_bad_setting_is_quoted_without_its_secrets(tmp_path):
    with pytest.raises(CheckpointError, match="mirror=.*bucket") as caught:
        CheckpointManager(tmp_path, mirror={"url": "s3://bucket", "secret": "hunter2"})
    assert "hunter2" not in str(caught.value)
