//! Replaces the `br_table` through which a Go function is entered, resumed and jumped about in.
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

use std::collections::BTreeSet;

use wasm_encoder::{BlockType, InstructionSink};
use wasmparser::Operator;

use super::call::{is_dead_end, pushed, without_nops};
use super::{PLACE, SP};

/// Where an operator lies.
#[derive(Clone, Copy, Default)]
pub(super) struct Nesting {
    /// How many blocks are open.
    pub depth: u32,
    /// How many segments have begun.
    begun: u32,
}

impl Nesting {
    /// Moves past `operator`, and says whether a segment begins there.
    pub fn pass(&mut self, operator: &Operator<'_>, dispatch: Option<&Dispatch>) -> bool {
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

/// A function's `br_table`, and where it must still lead.
pub(super) struct Dispatch {
    /// Which operators are the `local.get` before it, and the loop around it.
    pub at: usize,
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
    pub fn find(operators: &[Operator<'_>]) -> Option<Self> {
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
            let resumes = || (follows_call(before) && !is_dead_end(&rest[1..])) || starts_with_call(&rest[1..]);
            if nesting.pass(operator, Some(&dispatch)) && resumes() {
                dispatch.resumable.insert(nesting.begun - 1);
            }
        }
        Some(dispatch)
    }

    /// Writes what replaces the dispatch or a jump, and says how many operators that is. `operators` are the function's
    /// from `at` on.
    pub fn replace(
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
    pushed(without_nops(segment)).is_some()
}
