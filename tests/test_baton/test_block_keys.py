import os
import subprocess
import sys

from baton.block_keys import block_keys, root_key


def test_keys_agree_between_processes():
    program = "from baton.block_keys import *; print(block_keys(root_key('salt'), range(8), 4)[-1].hex())"
    for seed in "12":
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.decode().strip() == block_keys(root_key("salt"), range(8), 4)[-1].hex()


def test_a_key_covers_its_whole_prefix_and_the_salt():
    cases = [("", [1, 2, 9, 9]), ("", [2, 1, 9, 9]), ("salt", [1, 2, 9, 9]), ("", [9, 9])]
    assert len({block_keys(root_key(salt), tokens, 2)[-1] for salt, tokens in cases}) == len(cases)


def test_only_full_blocks_have_keys_and_a_chain_can_be_continued():
    keys = block_keys(root_key(""), range(11), 4)
    assert len(keys) == 2
    assert block_keys(keys[0], range(4, 8), 4) == keys[1:]
