"""Writes fixture.gguf with Python's `gguf` package: a key of every type, and for each format that candle
lacks some random blocks beside the values that Python decodes from them."""

from pathlib import Path

import gguf
import numpy as np

random = np.random.default_rng(1)
writer = gguf.GGUFWriter(Path(__file__).with_suffix(".gguf"), "fixture")
writer.add_custom_alignment(64)
for kind, value in dict(
    uint8=200,
    int8=-100,
    uint16=60000,
    int16=-30000,
    uint32=4_000_000_000,
    int32=-2_000_000_000,
    uint64=2**63 + 1,
    int64=-(2**62),
    float32=1.5,
    float64=0.1,
    bool=True,
    string="é🦉",
).items():
    getattr(writer, f"add_{kind}")(kind, value)
writer.add_array("strings", ["a", "", "bc"])
writer.add_array("nested", [[1, 2], [3]])

for name, count in [("IQ4_NL", 8), ("IQ4_XS", 3), ("MXFP4", 8)]:
    kind = gguf.GGMLQuantizationType[name]
    blocks = random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = [0, 1, 2, 100, 127, 128, 140, 250]
    else:
        blocks[:, :2] = random.normal(size=(count, 1)).astype("<f2").view(np.uint8)
    writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.add_tensor(f"{name}.decoded", gguf.dequantize(blocks, kind))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
