#![doc = include_str!("../README.md")]

mod flush;
mod optional;
mod param;
pub mod shared;

use std::sync::LazyLock;

#[doc(hidden)]
pub use flush::flush_f16_subnormals;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior};
pub use param::{Param, Params};

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../wgsl/", $name, ".wgsl"))),)*] };
}

const FILES: &[(&str, &str)] = files! {
    "attention_coop" "attention_merge" "attention_split" "bandwidth" "basis_attention" "basis_index"
    "basis_write" "begin" "cache_age" "conv" "delta_net" "embed" "expert_tiles" "heads" "map" "matmul"
    "matmul_coop" "matvec" "norm" "route" "sample" "sample_accept" "sample_peaks" "sample_start" "stage"
    "parts/activation" "parts/basis" "parts/cache" "parts/cache_store" "parts/exact_f16"
    "parts/fragments" "parts/hadamard" "parts/head" "parts/input" "parts/logits" "parts/noise" "parts/observe"
    "parts/output" "parts/own_input" "parts/prepare" "parts/reach" "parts/reduce" "parts/rope" "parts/rounding"
    "parts/staged" "parts/team" "parts/tile_rows" "parts/tiles" "parts/weights"
};

static TEMPLATES: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(
        SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?,
    );
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.add_template_owned("shared", shared::wgsl())?;
    FILES.iter().try_for_each(|(name, source)| templates.add_template(name, source))?;
    Ok(templates)
});

/// A shader could not be rendered: its file or a parameter is missing.
#[derive(Debug, thiserror::Error)]
#[error("cannot render the shader `{file}`: {cause}")]
pub struct Error {
    file: &'static str,
    cause: String,
}

/// What a kernel does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It only reads.
    Read,
    /// It writes, and may read.
    Write,
}

/// One specialisation of a kernel. Equal shaders render to equal text, so this can key a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    file: &'static str,
    params: Params,
    bindings: Vec<(&'static str, Access)>,
}

impl Shader {
    /// The kernel in `wgsl/{file}.wgsl`, whose entry point is `main`.
    pub fn new(file: &'static str, params: Params) -> Self {
        Self { file, params, bindings: Vec::new() }
    }

    /// Adds parameters.
    pub fn set(&mut self, params: Params) {
        self.params.0.extend(params.0);
    }

    /// Gives the storage buffer `name` the next binding of group 0.
    pub fn bind(&mut self, name: &'static str, access: Access) {
        self.bindings.push((name, access));
    }

    /// The name of its file.
    pub fn file(&self) -> &'static str {
        self.file
    }

    /// The access to each buffer, in the order of the bindings.
    pub fn accesses(&self) -> impl ExactSizeIterator<Item = Access> {
        self.bindings.iter().map(|&(_, access)| access)
    }

    /// The WGSL source.
    pub fn render(&self) -> Result<String, Error> {
        let mut bound = Params::default();
        for (index, &(name, access)) in self.bindings.iter().enumerate() {
            let access = if access == Access::Read { "read" } else { "read_write" };
            let declaration = format!("@group(0) @binding({index}) var<storage, {access}> {name}");
            bound.0.push((name, declaration.into()));
        }
        bound.default_to_none(optional::buffers(self.file));
        let mut params = self.params.clone();
        params.default_to_none(optional::params(self.file));
        params.0.push(("bound", bound.into()));

        let failed = |cause: &minijinja::Error| Error { file: self.file, cause: format!("{cause:#}") };
        let templates = TEMPLATES.as_ref().map_err(failed)?;
        let context = Param::Map(params).to_value();
        templates
            .get_template(self.file)
            .and_then(|file| file.render(context))
            .map_err(|cause| failed(&cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gate(params: Params) -> Result<String, Error> {
        let mut shader = Shader::new("map", params! { op: "gate", width: 64_u32, activation: "silu" });
        shader.set(params);
        shader.bind("x", Access::Read);
        shader.bind("other", Access::Read);
        shader.bind("out", Access::Write);
        shader.render()
    }

    #[test]
    fn a_misspelt_flag_is_an_error() {
        assert!(gate(params! { whole_row: true }).unwrap().contains("other[row]"));
        assert!(gate(params! { whole_rows: true }).is_err());
    }
}
