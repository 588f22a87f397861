//! A kernel with its parameters and bindings, and the rendering of it to WGSL.

use std::sync::Arc;

use minijinja::value::Serde;
use minijinja::{Value, context};

use crate::kernels::KernelParams;
use crate::templates;

/// A shader could not be rendered, because its template names a parameter or a buffer that it was not given.
#[derive(Debug, thiserror::Error)]
#[error("cannot render the shader `{file}`: {cause}")]
pub struct Error {
    file: &'static str,
    cause: String,
}

/// What a kernel does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// The kernel only reads the buffer.
    Read,
    /// The kernel writes the buffer, and may read it.
    Write,
}

/// One specialisation of a kernel. Equal shaders render to equal text, so a `Shader` can key a pipeline cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    params: Arc<KernelParams>,
    bindings: Vec<(&'static str, Access)>,
}

impl Shader {
    /// Specialises the kernel that `params` belongs to. The entry point is always `main`.
    pub fn new(params: impl Into<KernelParams>) -> Self {
        Self { params: Arc::new(params.into()), bindings: Vec::new() }
    }

    /// Gives the storage buffer `name` the next binding of group 0.
    pub fn bind(&mut self, name: &'static str, access: Access) {
        self.bindings.push((name, access));
    }

    /// The name of the kernel's template in `wgsl/`, without the extension.
    pub fn file(&self) -> &'static str {
        self.params.file()
    }

    /// The access to each buffer, in the order of the bindings.
    pub fn accesses(&self) -> impl ExactSizeIterator<Item = Access> {
        self.bindings.iter().map(|&(_, access)| access)
    }

    /// Renders the WGSL source.
    pub fn render(&self) -> Result<String, Error> {
        let mut declarations = Vec::new();
        for (index, &(name, access)) in self.bindings.iter().enumerate() {
            let access = match access {
                Access::Read => "read",
                Access::Write => "read_write",
            };
            let declaration = format!("@group(0) @binding({index}) var<storage, {access}> {name}");
            declarations.push((name, Value::from(declaration)));
        }
        let params = Value::from(Serde(&*self.params));
        let variables = context! { bound => Value::from_pairs(declarations), ..params };
        templates::render(self.file(), variables).map_err(|cause| Error { file: self.file(), cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Bandwidth;

    #[test]
    fn a_buffer_that_is_not_bound_is_an_error() {
        let mut shader = Shader::new(Bandwidth { threads: 64, loads: 2 });
        shader.bind("x", Access::Read);
        let error = shader.render().unwrap_err().to_string();
        assert!(error.contains("`bandwidth`") && error.contains("undefined"), "{error}");
        shader.bind("out", Access::Write);
        assert!(shader.render().unwrap().contains("@binding(1) var<storage, read_write> out:"));
    }
}
