//! Rewrites one function of a Go module.
//!
//! Go writes a function as *segments*, each of which ends a `block`. Every call, resumption and jump names its *place*
//! in a local, and gets there through one `br_table`:
//!
//! ```text
//! loop
//!   block block block  local.get $place  br_table  end
//!     segment 0:  i32.const 2  local.set $place  br $loop
//!   end
//!     segment 1:  push the return address  i32.const 0  call $f  br_if $unwind
//!   end
//!     segment 2
//! end
//! ```
//!
//! | Go writes | It becomes | Which saves |
//! |---|---|---|
//! | A jump forward, round the loop | A branch to the segment | Moving every live value, and a check of the clock |
//! | A table of every place | Comparisons with the places that can be resumed or jumped back to | The table, and the moves on each of its edges |
//! | A push of the return address at each call | A negative place, from which the callee pushes it | About 25 bytes a call |
//! | Several returns | One | An epilogue each |

use std::collections::BTreeSet;

use wasm_encoder::{BlockType, InstructionSink, MemArg, ValType};
use wasmparser::{FunctionBody, Operator};

use super::GO_TYPE;

/// Locals: the place to start at, and a copy of the stack pointer.
const PLACE: u32 = 0;
const SP: u32 = 1;
/// The global that holds the stack pointer.
const GLOBAL_SP: u32 = 0;

/// A return address is a table slot above 16 bits of place. Packed, it has the sign bit and only this many of place.
const PACKED_PLACE_BITS: i32 = 12;

/// What can be called.
pub(super) struct Callees<'a> {
    pub first_function: u32,
    /// From that function on, whether each is rewritten to push its own return address.
    pub is_go: &'a [bool],
    /// The function that replaces `call_indirect`.
    pub indirect: u32,
}

impl Callees<'_> {
    fn pushes(&self, function: u32) -> bool {
        function.checked_sub(self.first_function).and_then(|index| self.is_go.get(index as usize)) == Some(&true)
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
    let (mut at, mut nesting) = (0, Nesting::default());
    while at < operators.len() {
        let (rest, mut code) = (&operators[at..], InstructionSink::new(&mut out));
        let replaced = match rest {
            [Operator::CallIndirect { type_index, .. }, ..] => {
                (*type_index == GO_TYPE).then(|| code.call(callees.indirect))?;
                Some(1)
            }
            _ if !is_go => None,
            _ if at == 0 => Some(prologue(&mut code)),
            _ => replace_call_or_return(rest, nesting, callees, &mut code)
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

/// Where an operator lies.
#[derive(Clone, Copy, Default)]
struct Nesting {
    /// How many blocks are open.
    depth: u32,
    /// How many segments have begun.
    begun: u32,
}

impl Nesting {
    /// Moves past `operator`, and says whether a segment begins there.
    fn pass(&mut self, operator: &Operator<'_>, dispatch: Option<&Dispatch>) -> bool {
        match operator {
            Operator::Block { .. } | Operator::Loop { .. } | Operator::If { .. } => self.depth += 1,
            Operator::End => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        let begins = *operator == Operator::End && dispatch.and_then(|it| it.depth_of(self.begun)) == Some(self.depth);
        self.begun += u32::from(begins);
        begins
    }
}

/// Writes what replaces the first of `operators`, if anything does, and says how many it replaces.
fn replace_call_or_return(
    operators: &[Operator<'_>],
    nesting: Nesting,
    callees: &Callees<'_>,
    code: &mut InstructionSink<'_>,
) -> Option<usize> {
    Some(match operators {
        [Operator::End] => (code.end().end(), 1).1,
        [Operator::Return, ..] => (code.br(nesting.depth), 1).1,
        // Read after the segment begins, the stack pointer need not be carried there by the dispatch.
        [
            Operator::GlobalGet { global_index: GLOBAL_SP },
            Operator::LocalSet { local_index: SP },
            Operator::BrIf { relative_depth },
            Operator::End,
            ..,
        ] => (code.br_if(*relative_depth).end().global_get(GLOBAL_SP).local_set(SP), 4).1,
        _ => {
            let (packed, function) = packed_call(operators).filter(|&(_, function)| callees.pushes(function))?;
            code.i32_const(packed).call(function);
            PUSH_LENGTH + 2
        }
    })
}

/// Pushes a packed return address, and opens the block that every return leaves. It replaces two operators.
fn prologue(code: &mut InstructionSink<'_>) -> usize {
    code.global_get(GLOBAL_SP).local_set(SP);
    code.local_get(PLACE).i32_const(0).i32_lt_s().if_(BlockType::Empty);
    code.local_get(SP).i32_const(8).i32_sub().local_tee(SP).global_set(GLOBAL_SP);
    code.local_get(SP);
    code.local_get(PLACE).i32_const(1).i32_shl().i32_const(PACKED_PLACE_BITS + 1).i32_shr_u();
    code.i64_extend_i32_u().i64_const(16).i64_shl();
    code.local_get(PLACE).i32_const((1 << PACKED_PLACE_BITS) - 1).i32_and().i64_extend_i32_u().i64_or();
    code.i64_store(MemArg { offset: 0, align: 3, memory_index: 0 });
    code.i32_const(0).local_set(PLACE).end();
    code.block(BlockType::Result(ValType::I32));
    2
}

const PUSH_LENGTH: usize = 8;

/// The return address that `operators` start by pushing.
fn pushed(operators: &[Operator<'_>]) -> Option<i64> {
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

/// The packed return address and the callee of a direct call, if the address is small enough.
fn packed_call(operators: &[Operator<'_>]) -> Option<(i32, u32)> {
    let address = pushed(operators)?;
    let [Operator::I32Const { value: 0 }, Operator::Call { function_index }, ..] = operators[PUSH_LENGTH..] else {
        return None;
    };
    let (slot, place) = (address >> 16, address & 0xffff);
    let fits = (0..1 << (31 - PACKED_PLACE_BITS)).contains(&slot) && place < 1 << PACKED_PLACE_BITS;
    fits.then_some((i32::MIN | (slot << PACKED_PLACE_BITS | place) as i32, function_index))
}

/// A function's `br_table`, and where it must still lead.
struct Dispatch {
    /// Which operators are the `local.get` before it, and the loop around it.
    at: usize,
    looped: Option<usize>,
    /// How many blocks lie around the segments' own, the loop included, and how many are those.
    outer: u32,
    blocks: u32,
    /// The segment of each place, and last that of any later place.
    segments: Vec<u32>,
    /// The places that are jumped back to.
    back: BTreeSet<i32>,
    /// The segments at which a goroutine can resume.
    resumable: BTreeSet<u32>,
}

impl Dispatch {
    fn find(operators: &[Operator<'_>]) -> Option<Self> {
        let opens = |operator: &&Operator<'_>| matches!(operator, Operator::Block { .. } | Operator::Loop { .. });
        let at = 2 + operators[2..].iter().take_while(opens).count();
        let [Operator::LocalGet { local_index: PLACE }, Operator::BrTable { targets }, ..] = &operators[at..] else {
            return None;
        };
        let segments: Vec<u32> = targets.targets().chain([Ok(targets.default())]).collect::<Result<_, _>>().ok()?;
        let (depth, blocks) = (at as u32 - 2, targets.default().checked_add(1)?);
        let outer = depth.checked_sub(blocks).filter(|_| segments.is_sorted())?;
        let looped = Some(1 + outer as usize).filter(|&at| matches!(operators[at], Operator::Loop { .. }));
        let mut dispatch =
            Self { at, looped, outer, blocks, segments, back: BTreeSet::new(), resumable: BTreeSet::new() };

        let mut nesting = Nesting { depth, begun: 0 };
        for (index, operator) in operators.iter().enumerate().skip(at) {
            let (before, rest) = operators.split_at(index);
            let jump = dispatch.jump(rest, nesting).filter(|&place| dispatch.segment(place) < nesting.begun);
            dispatch.back.extend(jump);
            if nesting.pass(operator, Some(&dispatch)) && (follows_call(before) || starts_with_call(&rest[1..])) {
                dispatch.resumable.insert(nesting.begun - 1);
            }
        }
        Some(dispatch)
    }

    /// As [`replace_call_or_return`], for the dispatch and the jumps. `operators` are the function's from `at` on.
    fn replace(
        &self,
        at: usize,
        operators: &[Operator<'_>],
        nesting: Nesting,
        code: &mut InstructionSink<'_>,
    ) -> Option<usize> {
        if at == self.at {
            self.write(code);
            return Some(2);
        }
        if self.looped == Some(at) && self.back.is_empty() {
            code.block(BlockType::Empty);
            return Some(1);
        }
        let segment = Some(self.segment(self.jump(operators, nesting)?)).filter(|&segment| segment >= nesting.begun)?;
        code.br(nesting.depth.checked_sub(self.depth_of(segment)? + 1)?);
        Some(3)
    }

    /// How many blocks lie around the one whose end begins `segment`.
    fn depth_of(&self, segment: u32) -> Option<u32> {
        Some(self.outer + self.blocks.checked_sub(segment + 1)?)
    }

    fn segment(&self, place: i32) -> u32 {
        self.segments[(place as usize).min(self.segments.len() - 1)]
    }

    /// The place that `operators` start by jumping to.
    fn jump(&self, operators: &[Operator<'_>], nesting: Nesting) -> Option<i32> {
        match operators {
            [
                Operator::I32Const { value },
                Operator::LocalSet { local_index: PLACE },
                Operator::Br { relative_depth },
                ..,
            ] if self.looped.is_some() && nesting.depth.checked_sub(self.outer) == Some(*relative_depth) => {
                Some(*value)
            }
            _ => None,
        }
    }

    /// Loops come first, then calls, then the rare resumptions.
    fn write(&self, code: &mut InstructionSink<'_>) {
        for &place in self.back.iter().rev() {
            code.local_get(PLACE).i32_const(place).i32_eq().br_if(self.segment(place));
        }
        if self.resumable.len() > 2 {
            code.local_get(PLACE).i32_eqz().br_if(0);
        }
        for &segment in self.resumable.iter().rev().filter(|&&segment| segment > 0) {
            let first = self.segments.partition_point(|&other| other < segment);
            code.local_get(PLACE).i32_const(first as i32).i32_ge_u().br_if(segment);
        }
    }
}

/// A goroutine that was unwound in a call resumes after it.
fn follows_call(before: &[Operator<'_>]) -> bool {
    matches!(before, [.., Operator::LocalSet { local_index: SP }, Operator::BrIf { .. }])
}

/// One that has recovered from a panic resumes at its call of `deferreturn`, which takes no arguments.
fn starts_with_call(segment: &[Operator<'_>]) -> bool {
    pushed(&segment[segment.iter().take_while(|operator| matches!(operator, Operator::Nop)).count()..]).is_some()
}
