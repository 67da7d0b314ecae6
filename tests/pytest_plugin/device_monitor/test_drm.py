"""AMD's and Intel's GPUs, as files in the formats that the kernel documents. No real driver is asked."""

import ctypes
import struct

import pytest

from outlast._pytest.device_monitor import drm
from outlast._system import gpus
from pytest_plugin.device_monitor.test_gpus import GIB, recorded
from pytest_plugin.support import TWO

XE = "drm-driver:\txe\ndrm-total-system:\t9 MiB\ndrm-total-gtt:\t192 KiB\ndrm-total-cycles-rcs:\t7655\n"


@pytest.mark.parametrize(
    ("fdinfo", "size"),
    [
        (
            XE + "drm-total-vram0:\t8 MiB\ndrm-resident-vram0:\t4 KiB\ndrm-total-vram1:\t512\n",
            (8 << 20) + 512,
        ),
        ("drm-driver:\ti915\ndrm-total-local0:\t20 KiB\ndrm-total-stolen-local0:\t4 MiB\n", 20 << 10),
        ("drm-driver:\tamdgpu\ndrm-memory-vram:\t2068 KiB\ndrm-memory-gtt: \t8192 KiB\n", 2068 << 10),
        ("drm-total-vram:\t3 MiB\ndrm-resident-vram:\t3 MiB\ndrm-memory-vram:\t3072 KiB\n", 3 << 20),
        (XE, None),
    ],
)
def test_only_a_cards_own_memory_counts(fdinfo, size):
    assert drm.device_memory(fdinfo) == size


def add_amd(project, number, reachable=True):
    facts = f"simd_count 440\ndrm_render_minor {128 + number}\nunique_id {0xABC0 + number}\ndevice_id 29711\n"
    project.write("root/sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0\n")
    project.write(f"root/sys/class/kfd/kfd/topology/nodes/{9 + number}/properties", facts)
    device = f"root/sys/class/drm/renderD{128 + number}/device"
    project.write(f"{device}/mem_info_vram_total", f"{(9 + number) * GIB}\n")
    project.write(f"{device}/mem_info_vram_used", f"{GIB}\n")
    if reachable:
        project.write(f"root/dev/dri/renderD{128 + number}")


def test_amds_gpus_are_counted_without_those_out_of_reach(project, monkeypatch):
    monkeypatch.setattr(drm, "ROOT", project.root / "root")
    for number in range(3):
        add_amd(project, number, reachable=number != 1)
    inventory = drm.Drm(gpus.AMD).inventory
    assert [(gpu.entry, gpu.free) for gpu in inventory.gpus] == [("0", 8 * GIB), ("1", 10 * GIB)]
    assert inventory.candidates("GPU-000000000000abc2") == inventory.candidates("1")


@pytest.mark.parametrize("driver", ["xe", "i915"])
@pytest.mark.parametrize(("hierarchy", "free"), [("FLAT", [30, 40, 10, 20]), ("COMPOSITE", [70, 30])])
def test_intels_tiles_come_by_pci_address_and_before_an_integrated_gpu(
    project, monkeypatch, driver, hierarchy, free
):
    root = project.root / "root"
    for number, (address, tiles) in enumerate(
        {"00:02.0": "", "9a:00.0": "10 20", "18:00.0": "30 40"}.items()
    ):
        device = project.write(f"root/sys/devices/0000:{address}/device", "0x0bd5\n").parent
        (device / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
        (project.write(f"root/sys/class/drm/renderD{128 + number}/dev").parent / "device").symlink_to(device)
        project.write(f"root/dev/dri/renderD{128 + number}", tiles)

    def ioctl(descriptor, number, request):
        """As the kernel's headers describe the two queries."""
        regions = [(0, 999), *((1, int(size)) for size in drm.os.pread(descriptor, 99, 0).split())]
        answer = struct.pack("=I4x" if driver == "xe" else "=I12x", len(regions))
        for kind, size in regions:
            answer += struct.pack("=HHIQQ64x", kind, 0, 0, size + 5, 5 if driver == "xe" else size)
        if driver == "xe":
            _, query, size, data = struct.unpack("=QIIQ16x", request)
        else:
            item = struct.unpack("=IIQ", request)[2]
            query, size, _, data = struct.unpack("=QiIQ", ctypes.string_at(item, 24))
            ctypes.memmove(item + 8, struct.pack("=i", len(answer)), 4)
        assert (number, query) == ((0xC0286440, 1) if driver == "xe" else (0xC0106479, 4))
        ctypes.memmove(data, answer, size)
        return request[:12] + struct.pack("=I", len(answer)) + request[16:]

    monkeypatch.setattr(drm, "ROOT", root)
    monkeypatch.setattr(drm.fcntl, "ioctl", ioctl)
    monkeypatch.setenv("ZE_FLAT_DEVICE_HIERARCHY", hierarchy)
    found = [(gpu.entry, gpu.free) for gpu in drm.Drm(gpus.INTEL).inventory.gpus]
    assert found == [*((str(index), size) for index, size in enumerate(free)), (None, None)]


def test_a_run_finds_deals_and_learns_amds_gpus(suite):
    for number in range(3):
        add_amd(suite, number)
    hook = f"from outlast._pytest.device_monitor import drm; drm.ROOT /= {str(suite.root / 'root')!r}"
    suite.env["PYTHONPATH"] = str(suite.write("hook/sitecustomize.py", hook).parent)
    suite.env["HIP_VISIBLE_DEVICES"] = "1,2"
    suite.tests("""
        import pathlib
        @pytest.mark.parametrize("size", [1, 3])
        def test_it(size):
            spy.log("seen", os.environ["ROCR_VISIBLE_DEVICES"] + os.environ["HIP_VISIBLE_DEVICES"])
            process = pathlib.Path(f"root/proc/{os.getpid()}")
            for folder in ("fd", "fdinfo"): (process / folder).mkdir(parents=True)
            for descriptor in "78":  # one client, twice
                text = f"drm-pdev: 0000:03:00.0\\ndrm-client-id: 5\\ndrm-memory-vram: {size << 20} KiB\\n"
                (process / "fdinfo" / descriptor).write_text(text)
                (process / "fd" / descriptor).symlink_to("/dev/dri/renderD128")
            spy.meet("both", 2); time.sleep(0.05)
    """)
    ran = suite.pytest(TWO, "--outlast-devices=ROCR_VISIBLE_DEVICES", "--outlast-state=state")
    assert ran.code == 0 and "1 (AMD 0x740f, 9.7 GB free), 2 (AMD 0x740f, 10.7 GB free)" in ran.out, ran
    assert sorted(suite.values("seen")) == ["10", "20"] and recorded(suite) == {"it[1]": 1, "it[3]": 3}
