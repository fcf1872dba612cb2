"""Which block of memory each array in a batch is found in."""

import numpy as np
import pytest
import torch

from gpucells.workers.object_table import ObjectTable


def received(table, packed):
    values = {}
    table.unpack(packed.batch, packed.blocks, values.__setitem__)
    return values


@pytest.mark.parametrize("order", [1, -1])
def test_empty_arrays_take_no_memory_along(order):
    sent = [torch.empty(0), *(np.empty((0, width)) for width in range(1, 5))][::order]
    packed = ObjectTable({}).pack({"empty": sent})

    assert sum(block.nbytes for block in packed.blocks.values()) == 0
    assert [each.shape for each in received(ObjectTable({}), packed)["empty"]] == [
        each.shape for each in sent
    ]


def test_a_block_is_found_though_it_spans_many_earlier_ones():
    memory, sender, receiver = bytearray(range(200)), ObjectTable({}), ObjectTable({})
    received(
        receiver, sender.pack({"parts": [np.frombuffer(memory, "u1", 2, 10 * at) for at in range(1, 9)]})
    )
    later = {"whole": np.frombuffer(memory, "u1"), "tail": np.frombuffer(memory, "u1", offset=190)}

    values = received(receiver, sender.pack(later))

    assert values["tail"].tolist() == list(range(190, 200))
    assert np.shares_memory(values["tail"], values["whole"])
