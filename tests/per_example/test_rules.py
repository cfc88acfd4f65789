import pytest

from tests.per_example.checker import Data, check, per_example
from tests.per_example.rule_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_one_pass_equals_the_definition(name):
    data = Data()
    check(per_example(CASES[name](data)), data)
