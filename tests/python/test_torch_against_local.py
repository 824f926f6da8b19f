"""Partitioned modules against local ones, on a sample of the programs of module_programs.py."""

import pytest

from module_programs import FEATURES, check


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FEATURES)))
def test_each_thing_that_a_module_may_do(two_workers, seed, name):
    check(seed, [name], calls=10)


@pytest.mark.parametrize("seed", range(4))
def test_several_of_them_together(pair, seed):
    check(seed)
