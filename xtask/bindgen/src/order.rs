//! Reorders the functions of a WebAssembly module so that the module compresses better.
//!
//! gzip finds a repeat only within 32 KiB. Sorting the functions by their bytes makes neighbours of similar
//! ones, such as the instances of one generic function. No instruction changes, apart from function indices.

use std::convert::Infallible;

use wasm_encoder::reencode::{Error, Reencode};
use wasm_encoder::{CodeSection, FunctionSection, Module};
use wasmparser::{CodeSectionReader, FunctionSectionReader, Parser, Payload, TypeRef};

/// Returns the module `wasm` with its functions sorted.
pub fn sort_functions(wasm: &[u8]) -> Result<Vec<u8>, Error> {
    let mut imported_functions = 0;
    let mut bodies = Vec::new();
    for payload in Parser::new(0).parse_all(wasm) {
        match payload? {
            Payload::ImportSection(section) => {
                for import in section.into_imports() {
                    if matches!(import?.ty, TypeRef::Func(_)) {
                        imported_functions += 1;
                    }
                }
            }
            Payload::CodeSectionEntry(body) => bodies.push(body.as_bytes()),
            _ => {}
        }
    }

    let mut order: Vec<usize> = (0..bodies.len()).collect();
    order.sort_by_key(|&body| bodies[body]);
    // Imported functions come first in the index space, and keep their indices.
    let mut new_indices: Vec<u32> = (0..(imported_functions + bodies.len()) as u32).collect();
    for (position, &body) in order.iter().enumerate() {
        new_indices[imported_functions + body] = (imported_functions + position) as u32;
    }

    let mut module = Module::new();
    Reordering { order, new_indices }.parse_core_module(&mut module, Parser::new(0), wasm)?;
    Ok(module.finish())
}

struct Reordering {
    /// The old position of each function body, in the new order.
    order: Vec<usize>,
    /// The new index of each function, by its old index.
    new_indices: Vec<u32>,
}

impl Reencode for Reordering {
    type Error = Infallible;

    fn function_index(&mut self, old_index: u32) -> Result<u32, Error> {
        Ok(self.new_indices[old_index as usize])
    }

    fn parse_function_section(
        &mut self,
        functions: &mut FunctionSection,
        section: FunctionSectionReader<'_>,
    ) -> Result<(), Error> {
        let type_indices = section.into_iter().collect::<Result<Vec<_>, _>>()?;
        for &position in &self.order {
            functions.function(type_indices[position]);
        }
        Ok(())
    }

    fn parse_code_section(
        &mut self,
        code: &mut CodeSection,
        section: CodeSectionReader<'_>,
    ) -> Result<(), Error> {
        let bodies = section.into_iter().collect::<Result<Vec<_>, _>>()?;
        for position in self.order.clone() {
            self.parse_function_body(code, bodies[position].clone())?;
        }
        Ok(())
    }
}
