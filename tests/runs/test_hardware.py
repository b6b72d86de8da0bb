import pytest

from byolkit.runs import hardware


@pytest.mark.parametrize(
    ("device", "capability", "flags", "faster"),
    [
        ("cuda", (6, 1), {"amx_bf16"}, None),
        ("cuda", (7, 5), set(), "fp16"),
        ("GPU", (9, 0), set(), "bf16"),
        ("CPU", None, {"avx2", "avx512_bf16"}, "bf16"),
        ("cpu", None, {"avx2", "avx512f"}, None),
    ],
)
def test_the_summary_names_a_faster_precision(device, capability, flags, faster, monkeypatch):
    monkeypatch.setattr(hardware, "_cpu_flags", lambda: flags)
    found = hardware.faster_precision(device, capability)
    assert found == faster
    assert (f"--mixed_precision {faster}" in hardware.describe_precision("fp32", found)) == bool(
        faster
    )
    assert hardware.describe_precision("bf16", found) == "bf16"
