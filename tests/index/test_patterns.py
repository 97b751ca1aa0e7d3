import pytest

from ckptmgr.index.patterns import KeyPatterns, pattern_for


@pytest.mark.parametrize(
    ("pattern", "named", "other"),
    [
        ("model.head.*", "model.head.0.weight", "model.header.weight"),
        ("model.head", "model.head.weight", "model.header.weight"),
        ("model.cache*", "model.cached_keys", "teacher.model.cache"),
        ("*.bias", "model.0.bias", "model.0.bias_scale"),
        ("model.[23].*", "model.3.bias", "model.4.bias"),
        ("nets['G'].head.*", "nets['G'].head.bias", "nets['D'].head.bias"),
        ("nets", "nets[0].bias", "nets2.bias"),
        (pattern_for("model.a*b"), "model.a*b", "model.ab"),
    ],
)
def test_what_a_pattern_names(pattern, named, other):
    patterns = KeyPatterns(["unrelated", pattern])
    assert patterns.matches(named)
    assert not patterns.matches(other)


def test_no_patterns_name_nothing():
    assert not KeyPatterns()
    assert not KeyPatterns().matches("model")
