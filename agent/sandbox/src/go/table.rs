//! Functions that stand in for Go's function table.
//!
//! The table lists every function. For each, wasmtime compiles an entry point for the host, and keeps 40 bytes in every
//! instance, which are written on first use and cannot be swapped. A `br_table` of direct calls needs neither.

use wasm_encoder::{BlockType, Function, InstructionSink};

use super::GO_TYPE;

/// How many calls one function chooses among.
const GROUP: usize = 1024;

/// The parameters of each of these functions, in the order in which `call_indirect` takes them.
const PLACE: u32 = 0;
const SLOT: u32 = 1;

pub(super) struct Table<'a> {
    /// The slot, and the index, of the first function that is listed.
    pub first_slot: u32,
    pub first_function: u32,
    /// The type of each function that is listed.
    pub types: &'a [u32],
    /// The type of the functions that are made here.
    pub own_type: u32,
}

impl Table<'_> {
    /// The index of the function that replaces `call_indirect`.
    pub fn entry(&self) -> u32 {
        self.first_function + self.types.len() as u32
    }

    /// That function, which picks a group, and then one for each group.
    pub fn functions(&self) -> impl Iterator<Item = Function> {
        let groups = self.types.chunks(GROUP);
        let entry = choose(self.first_slot, GROUP.ilog2(), groups.len(), |code, group| {
            code.local_get(PLACE).local_get(SLOT).return_call(self.entry() + 1 + group as u32);
        });
        let group = |(group, types): (usize, &[u32])| {
            let first = (group * GROUP) as u32;
            choose(self.first_slot.wrapping_add(first), 0, types.len(), |code, index| match types[index] {
                GO_TYPE => drop(code.local_get(PLACE).return_call(self.first_function + first + index as u32)),
                _ => drop(code.unreachable()),
            })
        };
        [entry].into_iter().chain(groups.enumerate().map(group))
    }
}

/// A function that runs `case` number `(slot - first) >> shift`, and traps if there is none.
fn choose(first: u32, shift: u32, cases: usize, case: impl Fn(&mut InstructionSink<'_>, usize)) -> Function {
    let mut function = Function::new([]);
    let mut code = function.instructions();
    for _ in 0..=cases {
        code.block(BlockType::Empty);
    }
    code.local_get(SLOT).i32_const(first as i32).i32_sub().i32_const(shift as i32).i32_shr_u();
    code.br_table(0..cases as u32, cases as u32);
    for index in 0..cases {
        case(code.end(), index);
    }
    code.end().unreachable().end();
    function
}
