//! Compiles a template, and puts a [guard](super::guard) at each instruction that can do more than a step's work.

use std::collections::BTreeSet;

use minijinja::machinery::{CodeGenerator, Instruction, Instructions, parse};
use minijinja::{Error, Value};

use super::NAME;
use super::source::{prepare, refuse, syntax};

/// The Jinja tests that look only at a value's kind, and so need no guard.
const KIND_TESTS: &[&str] = &["defined", "undefined", "none", "string", "mapping", "sequence", "iterable"];

self_cell::self_cell!(
    /// A compiled template: its instructions, and the prepared source that they borrow from.
    pub(super) struct Code {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
);

impl Code {
    pub(super) fn compile(source: &str) -> Result<Self, Error> {
        Self::try_new(prepare(source)?, |prepared| compile(prepared))
    }

    pub(super) fn instructions(&self) -> &Instructions<'_> {
        self.borrow_dependent()
    }
}

impl std::fmt::Debug for Code {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Code").finish_non_exhaustive()
    }
}

/// Compiles a source that [`prepare`] returned.
fn compile(source: &str) -> Result<Instructions<'_>, Error> {
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&parse(source, NAME, syntax()?)?);
    let (plain, _) = generator.finish();
    let mut code: Vec<_> = (0..).map_while(|at| plain.get(at).cloned()).collect();
    check_scopes(&code)?;

    let targets: BTreeSet<u32> = code.iter_mut().filter_map(|it| target(it).copied()).collect();
    let mut guarded = Instructions::new(NAME, source);
    let mut moved_to = vec![0];
    let mut constant = None;
    for (instruction, at) in code.iter().zip(0..) {
        let line = plain.get_line(at).unwrap_or(0) as u16;
        let mut end = 0;
        for part in guard(instruction.clone(), constant.filter(|_| !targets.contains(&at)))? {
            end = guarded.add_with_line(part, line) + 1;
        }
        moved_to.push(end);
        constant = if let Instruction::LoadConst(value) = instruction { Some(value) } else { None };
    }
    for at in 0..moved_to[code.len()] {
        if let Some(target) = guarded.get_mut(at).and_then(target) {
            *target = moved_to[*target as usize];
        }
    }
    Ok(guarded)
}

/// The instructions that replace `instruction`. `constant` is its last operand, if that is a known constant.
fn guard<'s>(instruction: Instruction<'s>, constant: Option<&Value>) -> Result<Vec<Instruction<'s>>, Error> {
    use Instruction::*;
    // Passes the top `count` values of the stack to a guard, and pushes what the guard returns.
    let show =
        |guard, count| vec![BuildList(Some(count)), ApplyFilter(guard, Some(1), !0), UnpackList(count)];
    let before = |guard, count| [show(guard, count), vec![instruction.clone()]].concat();
    let settled = |code: Vec<_>| [code, show("@settle", 1)].concat();
    // Replaces the instruction by a guard that does the same work.
    let instead = |guard, name: &str, count: Option<u16>| {
        vec![BuildList(count.map(usize::from)), LoadConst(name.into()), ApplyFilter(guard, Some(2), !0)]
    };
    let is_by_short_text = constant.and_then(Value::as_str).is_some_and(|text| text.len() <= 64);
    Ok(match instruction {
        Eq | Ne | GetItem if is_by_short_text => vec![instruction],
        PerformTest(name, ..) if KIND_TESTS.contains(&name) => vec![instruction],
        Eq | Ne | Lt | Lte | Gt | Gte => before("@compare", 2),
        CompareAndPreserve(_) => before("@read", 2),
        MergeKwargs(count) => before("@read", count),
        In => before("@search", 2),
        GetItem => before("@index", 2),
        PushLoop(_) | FastRecurse => before("@iterate", 1),
        Slice => settled(before("@slice", 4)),
        StringConcat => settled(before("@print", 2)),
        BuildMap(pairs) => settled(before("@read", 2 * pairs)),
        Add | Mul | BuildList(_) | BuildTuple(_) | BuildMacro(..) | EndCapture => settled(vec![instruction]),
        ApplyFilter(name, count, _) => instead("@filter", name, count),
        PerformTest(name, count, _) => instead("@test", name, count),
        CallMethod(name, count) => instead("@method", name, count),
        CallFunction(name, count) => instead("@function", name, count),
        CallObject(count) => instead("@object", "", count),
        SetAttr(name) => [instead("@assign", name, Some(2)), vec![DiscardTop]].concat(),
        // `Emit` goes through the formatter, which counts the bytes that are printed.
        EmitRaw(text) => vec![LoadConst(Value::from_safe_string(text.to_owned())), Emit],
        Include(_) | LoadBlocks | ExportLocals | CallBlock(_) | FastSuper => {
            return refuse("a chat template stands alone, with no `include`, `import`, `extends` or `block`");
        }
        // There is no wildcard, so that a new instruction in minijinja cannot go unguarded.
        Emit | StoreLocal(_) | Lookup(_) | GetAttr(_) | LoadConst(_) | BuildKwargs(_) | UnpackList(_)
        | UnpackLists(_) | Sub | Div | IntDiv | Rem | Pow | Neg | Not | PushWith | Iterate(_)
        | PushDidNotIterate | PopFrame | PopLoopFrame | Jump(_) | JumpIfFalse(_) | JumpIfFalseOrPop(_)
        | JumpIfTrueOrPop(_) | PushAutoEscape | PopAutoEscape | BeginCapture(_) | DupTop | DiscardTop
        | Swap | Return | IsUndefined | Enclose(_) | GetClosure => vec![instruction],
    })
}

/// The jump target of an instruction, if it has one.
fn target<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Jump(to) | JumpIfFalse(to) | JumpIfFalseOrPop(to) | JumpIfTrueOrPop(to) | Iterate(to) => Some(to),
        BuildMacro(_, body, _) => Some(body),
        _ => None,
    }
}

/// Refuses a `break` or `continue` that jumps out of an open scope, which would make the interpreter panic.
fn check_scopes(code: &[Instruction]) -> Result<(), Error> {
    use Instruction::*;
    let body = |it: &Instruction| if let BuildMacro(_, body, _) = it { Some(*body) } else { None };
    let bodies: BTreeSet<u32> = code.iter().filter_map(body).collect();
    let mut depths = vec![0];
    let mut depth = 0;
    for (instruction, next) in code.iter().zip(1..) {
        depth += match instruction {
            PushWith | PushLoop(_) | BeginCapture(_) | PushAutoEscape => 1,
            PopFrame | PopLoopFrame | EndCapture | PopAutoEscape | Return => -1,
            _ => i32::from(bodies.contains(&next)),
        };
        depths.push(depth);
    }
    if code.iter().zip(&depths).any(|(it, &depth)| matches!(it, Jump(to) if depths[*to as usize] != depth)) {
        return refuse("`break` and `continue` cannot leave any block but `if`");
    }
    Ok(())
}
