import pytest

from outlast._system.gpus import Gpu, Inventory

SLOW, FAST, TWIN = (
    Gpu(uuid, model, 1, uuid) for uuid, model in [("GPU-a1", "T4"), ("GPU-a2", "H100"), ("GPU-b", "T4")]
)
PARTS = [Gpu("MIG-x", "A100", 1, "GPU-c0", (1, 0)), Gpu("MIG-y", "A100", 1, "GPU-c0", (2, 0))]


@pytest.mark.parametrize(
    ("gpus", "order", "entry", "meant"),
    [
        ([SLOW, TWIN], None, "1", [TWIN]),
        ([SLOW, FAST], None, "1", [SLOW, FAST]),
        ([SLOW, FAST], "FASTEST_FIRST", "0", [SLOW, FAST]),
        ([SLOW, FAST], "PCI_BUS_ID", "1", [FAST]),
        ([SLOW, FAST], None, "2", []),
        ([SLOW, FAST], None, "GPU-A2", [FAST]),
        ([SLOW, FAST], None, "GPU-a", [SLOW, FAST]),
        ([SLOW, FAST], None, "", []),
        ([SLOW, FAST], None, "all", []),
        (PARTS, None, "MIG-y", PARTS[1:]),
        (PARTS, None, "MIG-GPU-c0/1/0", PARTS[:1]),
        (PARTS, None, "GPU-c0", PARTS),
        (PARTS, "PCI_BUS_ID", "0", PARTS),
    ],
)
def test_what_an_entry_means(gpus, order, entry, meant):
    assert Inventory(gpus, gpus is not PARTS, order == "PCI_BUS_ID").candidates(entry) == meant


@pytest.mark.parametrize(
    ("entries", "complete", "visible"),
    [
        ("1,0", True, 2),
        ("0,-1,1", True, 1),
        ("0,2,1", True, 1),
        ("0,2,1", False, 3),
        ("0,GPU-z,1", True, 1),
        ("0.1,1", True, 2),
    ],
)
def test_an_index_that_no_device_has_hides_the_rest(entries, complete, visible):
    assert len(Inventory([SLOW, TWIN], complete, False).visible(entries.split(","))) == visible
