"""The machine code for AVX-VNNI, which most hosts that run these tests cannot execute."""

import pytest
from llvmlite import binding, ir

from model_engine.backends.cpu.kernels.tiles import dots
from model_engine.backends.cpu.target import INSTRUCTION_SET, VNNI


@pytest.mark.skipif(INSTRUCTION_SET == "neon", reason="LLVM assembles only for the host's architecture")
@pytest.mark.parametrize(("add", "opcode"), [(dots.add_quads, 0x50), (dots.add_pairs, 0x52)], ids=["quads", "pairs"])
def test_dot_products_for_avx_vnni_are_encoded_as_vex(add, opcode, monkeypatch):
    """Alder Lake has no AVX-512, and so would fault on the same instruction as EVEX."""
    monkeypatch.setattr(dots, "INSTRUCTION_SET", "avx2")
    module, ymm = ir.Module(), ir.VectorType(ir.IntType(32), 8)
    function = ir.Function(module, ir.FunctionType(ymm, [ymm] * 3), "add")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(add(builder, VNNI, *function.args))

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine(cpu="alderlake")
    file = binding.ObjectFileRef.from_data(machine.emit_object(binding.parse_assembly(str(module))))
    code = b"".join(section.data() for section in file.sections() if section.is_text())
    assert code == bytes([0xC4, 0xE2, 0x75, opcode, 0xC2, 0xC3])  # ymm0 += ymm1 . ymm2, and return
