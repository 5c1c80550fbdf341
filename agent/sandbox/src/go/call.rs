//! Rewrites the calls in a Go function.

use wasm_encoder::{BlockType, InstructionSink, MemArg};
use wasmparser::Operator;

use super::{GLOBAL_SP, PLACE, SP};

/// A return address is a table slot above 16 bits of place. Packed, it has the sign bit and only this many of place.
const PACKED_PLACE_BITS: i32 = 12;
/// How many operators push a return address.
const PUSH_LENGTH: usize = 8;

/// A direct call whose return address can be packed.
pub(super) struct Call {
    pub packed: i32,
    pub function: u32,
}

impl Call {
    /// How many operators it takes.
    pub const LENGTH: usize = PUSH_LENGTH + 2;
    /// How many more read the stack pointer again and unwind.
    pub const SEQUEL: usize = 3;

    /// The call that `operators` start with.
    pub fn at(operators: &[Operator<'_>]) -> Option<Self> {
        let address = pushed(operators)?;
        let [Operator::I32Const { value: 0 }, Operator::Call { function_index }, ..] = operators[PUSH_LENGTH..] else {
            return None;
        };
        let (slot, place) = (address >> 16, address & 0xffff);
        let fits = (0..1 << (31 - PACKED_PLACE_BITS)).contains(&slot) && place < 1 << PACKED_PLACE_BITS;
        fits.then_some(Self { packed: i32::MIN | (slot << PACKED_PLACE_BITS | place) as i32, function: function_index })
    }
}

/// Whether the call that comes before `sequel` can only unwind. Go expects that of one which is followed by a trap, and
/// of one inside an `if`, where it could not resume: those are for a nil pointer and for a larger stack.
pub(super) fn only_unwinds(sequel: &[Operator<'_>], is_in_if: bool) -> bool {
    match sequel {
        [
            Operator::GlobalGet { global_index: GLOBAL_SP },
            Operator::LocalSet { local_index: SP },
            Operator::BrIf { .. },
            Operator::End,
            next @ ..,
        ] => is_in_if || is_dead_end(next),
        _ => false,
    }
}

pub(super) fn is_dead_end(segment: &[Operator<'_>]) -> bool {
    matches!(without_nops(segment), [Operator::Unreachable, ..])
}

pub(super) fn without_nops<'a, 'b>(operators: &'a [Operator<'b>]) -> &'a [Operator<'b>] {
    &operators[operators.iter().take_while(|operator| matches!(operator, Operator::Nop)).count()..]
}

/// Reads the stack pointer, and pushes the return address if the caller has packed one.
pub(super) fn prologue(code: &mut InstructionSink<'_>) {
    code.global_get(GLOBAL_SP).local_set(SP);
    code.local_get(PLACE).i32_const(0).i32_lt_s().if_(BlockType::Empty);
    code.local_get(SP).i32_const(8).i32_sub().local_tee(SP).global_set(GLOBAL_SP);
    code.local_get(SP);
    code.local_get(PLACE).i32_const(1).i32_shl().i32_const(PACKED_PLACE_BITS + 1).i32_shr_u();
    code.i64_extend_i32_u().i64_const(16).i64_shl();
    code.local_get(PLACE).i32_const((1 << PACKED_PLACE_BITS) - 1).i32_and().i64_extend_i32_u().i64_or();
    code.i64_store(MemArg { offset: 0, align: 3, memory_index: 0 });
    code.i32_const(0).local_set(PLACE).end();
}

/// The return address that `operators` start by pushing.
pub(super) fn pushed(operators: &[Operator<'_>]) -> Option<i64> {
    match operators {
        [
            Operator::LocalGet { local_index: SP },
            Operator::I32Const { value: 8 },
            Operator::I32Sub,
            Operator::LocalTee { local_index: SP },
            Operator::GlobalSet { global_index: GLOBAL_SP },
            Operator::LocalGet { local_index: SP },
            Operator::I64Const { value },
            Operator::I64Store { memarg },
            ..,
        ] if memarg.offset == 0 => Some(*value),
        _ => None,
    }
}
