//! Rewrites one function of a Go module.
//!
//! | Go writes | It becomes | Which saves |
//! |---|---|---|
//! | A jump forward, round the [dispatch](super::dispatch)'s loop | A branch to the segment | Moving every live value, and a check of the clock |
//! | A table of every place | Comparisons with the places that can be resumed or jumped back to | The table, and the moves on each of its edges |
//! | A push of the return address at each call | A negative place, from which the callee pushes it | About 25 bytes a call |
//! | A call at each check that can panic | A branch to one call of that callee | The call, and saving every live value round it |
//! | Several returns | One | An epilogue each |
//! | The sum of the stack pointer and a constant, as an address | An offset | An instruction and a register |
//! | `memory.copy` and `memory.fill` | Calls | Their checks of bounds |

use std::collections::BTreeMap;

use wasm_encoder::{BlockType, InstructionSink, MemArg, ValType};
use wasmparser::{FunctionBody, Operator};

use super::call::{self, Call};
use super::dispatch::{Dispatch, Nesting};
use super::{GLOBAL_SP, GO_TYPE, PLACE, SP};

/// What can be called.
pub(super) struct Callees<'a> {
    pub first_function: u32,
    /// From that function on, whether each is rewritten to push its own return address.
    pub is_go: &'a [bool],
    /// The functions that replace `call_indirect`, `memory.copy` and `memory.fill`.
    pub indirect: u32,
    pub copy: u32,
    pub fill: u32,
}

impl Callees<'_> {
    /// The call that `operators` start with, if its callee can push the return address.
    fn packed(&self, operators: &[Operator<'_>]) -> Option<Call> {
        let is_go = |function: u32| self.is_go.get(function.checked_sub(self.first_function)? as usize);
        Call::at(operators).filter(|call| is_go(call.function) == Some(&true))
    }
}

/// Whether a function has Go's calling convention and registers. A few in assembly have their own.
pub(super) fn is_go(ty: u32, body: &FunctionBody<'_>) -> bool {
    let Ok(mut operators) = body.get_operators_reader() else { return false };
    ty == GO_TYPE
        && matches!(operators.read(), Ok(Operator::GlobalGet { global_index: GLOBAL_SP }))
        && matches!(operators.read(), Ok(Operator::LocalSet { local_index: SP }))
}

/// The new body. `None` if the old one is malformed, or is not as Go writes them.
pub(super) fn rewrite(body: &FunctionBody<'_>, is_go: bool, callees: &Callees<'_>) -> Option<Vec<u8>> {
    let (bytes, base) = (body.as_bytes(), body.range().start);
    let (mut operators, mut starts) = (Vec::new(), Vec::new());
    for operator in body.get_operators_reader().ok()?.into_iter_with_offsets() {
        let (operator, offset) = operator.ok()?;
        operators.push(operator);
        starts.push(offset - base);
    }
    starts.push(bytes.len());

    let mut out = bytes[..starts[0]].to_vec();
    let dispatch = if is_go { Dispatch::find(&operators) } else { None };
    let mut rewriter = Rewriter { callees, exits: Exits::find(&operators, callees), offsets: BTreeMap::new() };
    let (mut at, mut nesting) = (0, Nesting::default());
    while at < operators.len() {
        let (rest, mut code) = (&operators[at..], InstructionSink::new(&mut out));
        let replaced = match rest {
            [Operator::CallIndirect { type_index, .. }, ..] => {
                (*type_index == GO_TYPE).then(|| code.call(callees.indirect))?;
                Some(1)
            }
            _ if !is_go => None,
            _ => rewriter
                .replace(at, rest, nesting.depth, &mut code)
                .or_else(|| dispatch.as_ref()?.replace(at, rest, nesting, &mut code)),
        };
        if replaced.is_none() {
            out.extend(&bytes[starts[at]..starts[at + 1]]);
        }
        for operator in &rest[..replaced.unwrap_or(1)] {
            nesting.pass(operator, dispatch.as_ref().filter(|dispatch| at > dispatch.at));
        }
        at += replaced.unwrap_or(1);
    }
    Some(out)
}

/// The calls that can only unwind. Each of their callees gets a block round the function, and is called after it.
#[derive(Default)]
struct Exits {
    /// From the innermost block out.
    callees: Vec<u32>,
    /// The block for each call, by its first operator.
    blocks: BTreeMap<usize, u32>,
}

impl Exits {
    fn find(operators: &[Operator<'_>], callees: &Callees<'_>) -> Self {
        let (mut exits, mut is_if) = (Self::default(), Vec::new());
        for (at, operator) in operators.iter().enumerate() {
            match operator {
                Operator::Block { .. } | Operator::Loop { .. } => is_if.push(false),
                Operator::If { .. } => is_if.push(true),
                Operator::End => drop(is_if.pop()),
                _ => {}
            }
            if let Some(call) = callees.packed(&operators[at..])
                && call::only_unwinds(&operators[at + Call::LENGTH..], is_if.last() == Some(&true))
            {
                let known = exits.callees.iter().position(|&callee| callee == call.function);
                exits.blocks.insert(at, known.unwrap_or(exits.callees.len()) as u32);
                exits.callees.extend(known.is_none().then_some(call.function));
            }
        }
        exits
    }
}

struct Rewriter<'a> {
    callees: &'a Callees<'a>,
    exits: Exits,
    /// What to add to the offsets of the loads and stores ahead, by operator.
    offsets: BTreeMap<usize, u64>,
}

impl Rewriter<'_> {
    /// Writes what replaces the first of `operators`, if anything does, and says how many it replaces. They are the
    /// function's from `at` on, and lie inside `depth` of its own blocks.
    fn replace(
        &mut self,
        at: usize,
        operators: &[Operator<'_>],
        depth: u32,
        code: &mut InstructionSink<'_>,
    ) -> Option<usize> {
        let exits = self.exits.callees.len() as u32;
        let mut moved = |memarg: &wasmparser::MemArg| {
            Some(MemArg { offset: memarg.offset + self.offsets.remove(&at)?, align: 0, memory_index: 0 })
        };
        Some(match operators {
            _ if at == 0 => {
                call::prologue(code);
                code.block(BlockType::Result(ValType::I32));
                (0..exits).fold(code, |code, _| code.block(BlockType::Empty));
                2
            }
            [Operator::End] => {
                for (outside, &callee) in (1..=exits).rev().zip(&self.exits.callees) {
                    code.br(outside).end().local_get(PLACE).call(callee);
                }
                (code.end().end(), 1).1
            }
            [Operator::Return, ..] => (code.br(depth + exits), 1).1,
            [Operator::MemoryCopy { .. }, ..] => (code.call(self.callees.copy), 1).1,
            [Operator::MemoryFill { .. }, ..] => (code.call(self.callees.fill), 1).1,
            [Operator::I64Load { memarg }, ..] => (code.i64_load(moved(memarg)?), 1).1,
            [Operator::I64Store { memarg }, ..] => (code.i64_store(moved(memarg)?), 1).1,
            // Read after the segment begins, the stack pointer need not be carried there by the dispatch.
            [
                Operator::GlobalGet { global_index: GLOBAL_SP },
                Operator::LocalSet { local_index: SP },
                Operator::BrIf { relative_depth },
                Operator::End,
                ..,
            ] => (code.br_if(*relative_depth).end().global_get(GLOBAL_SP).local_set(SP), 4).1,
            [
                Operator::LocalGet { local_index: SP },
                Operator::I64ExtendI32U,
                Operator::I64Const { value: offset @ 0..0x1000_0000 },
                Operator::I64Add,
                Operator::I32WrapI64,
                next @ ..,
            ] => {
                self.offsets.insert(at + 5 + access(next)?, *offset as u64);
                (code.local_get(SP), 5).1
            }
            _ => {
                let Call { packed, function } = self.callees.packed(operators)?;
                code.i32_const(packed);
                match self.exits.blocks.get(&at) {
                    Some(block) => (code.local_set(PLACE).br(depth + block), Call::LENGTH + Call::SEQUEL).1,
                    None => (code.call(function), Call::LENGTH).1,
                }
            }
        })
    }
}

/// Which of `operators` loads or stores a word at the address that comes before them, if only simple ones lie between.
fn access(operators: &[Operator<'_>]) -> Option<usize> {
    let mut above = 0;
    for (index, operator) in operators.iter().enumerate() {
        above = match (operator, above) {
            (Operator::I64Load { .. }, 0) | (Operator::I64Store { .. }, 1) => return Some(index),
            (Operator::LocalGet { .. } | Operator::I64Const { .. }, _) => above + 1,
            (Operator::I64Load { .. } | Operator::I64ExtendI32U | Operator::I32WrapI64, 1..) => above,
            (Operator::I64Add, 2..) => above - 1,
            _ => return None,
        };
    }
    None
}
