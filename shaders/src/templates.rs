//! The Jinja environment that renders the files in `wgsl/`.

use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};

use crate::{kernels, shared};

/// Embeds files of `wgsl/`, as pairs of a template's name and its source.
macro_rules! sources {
    ($($name:literal,)*) => {
        &[$($crate::templates::embedded($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/wgsl/", $name, ".wgsl"))),)*]
    };
}
pub(crate) use sources;

/// A template's name and its source. A browser runs no LoRA adapters, so its build leaves their sources out.
pub(crate) const fn embedded(name: &'static str, source: &'static str) -> (&'static str, &'static str) {
    let is_lora = matches!(name.as_bytes(), [b'l', b'o', b'r', b'a', b'/', ..]);
    (name, if is_lora && cfg!(target_arch = "wasm32") { "" } else { source })
}

/// The code that several kernels share.
const PARTS: &[(&str, &str)] = sources![
    "basis/table",
    "lora/fused",
    "parts/activation",
    "parts/activations_buffer",
    "parts/attention_prologue",
    "parts/cache_policy",
    "parts/candidates",
    "parts/codebook",
    "parts/commit_token",
    "parts/delta_net",
    "parts/dequantize",
    "parts/dot",
    "parts/exact_f16",
    "parts/experts",
    "parts/flash_tile",
    "parts/fragments",
    "parts/gelu_erf",
    "parts/gemm_tiles",
    "parts/glu",
    "parts/gumbel",
    "parts/hadamard",
    "parts/halves",
    "parts/head_transform",
    "parts/kv_cache",
    "parts/kv_store",
    "parts/mamba2",
    "parts/matvec_input",
    "parts/matvec_sums",
    "parts/prologue",
    "parts/recurrent",
    "parts/reduce",
    "parts/relative_bias",
    "parts/rope",
    "parts/round_to_int8",
    "parts/router",
    "parts/segments",
    "parts/token_tiles",
    "parts/top_k",
    "parts/unroll",
];

static ENVIRONMENT: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    let syntax =
        SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?;
    environment.set_syntax(syntax);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // With a loader, a template is parsed only when a kernel first needs it.
    environment.set_loader(|name| Ok(source(name)));
    Ok(environment)
});

fn source(name: &str) -> Option<String> {
    if name == "shared" {
        return Some(shared::wgsl());
    }
    let (_, source) = kernels::SOURCES.iter().chain(PARTS).find(|(file, _)| *file == name)?;
    Some(source.to_string())
}

/// Feeds the text of every template to `hasher`, for a cache that must not outlive a change to a kernel.
pub fn hash_templates(hasher: &mut impl Hasher) {
    (kernels::SOURCES, PARTS).hash(hasher);
}

/// Renders the template called `name`. An error names the line of the template that failed.
pub fn render(name: &str, variables: Value) -> Result<String, String> {
    let describe = |error: &minijinja::Error| format!("{error:#}");
    let environment = ENVIRONMENT.as_ref().map_err(describe)?;
    let template = environment.get_template(name).map_err(|error| describe(&error))?;
    let mut wgsl = template.render(variables).map_err(|error| describe(&error))?;
    // Any kernel with an activation may call this function, but few do. WGSL allows declarations in any order.
    if wgsl.contains("gelu_erf(") {
        wgsl.extend(source("parts/gelu_erf"));
    }
    Ok(wgsl)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_flag_is_an_error() {
        let environment = ENVIRONMENT.as_ref().unwrap();
        let variables = minijinja::context! { whole_row => true };
        let render = |source| environment.render_str(source, variables.clone());
        assert_eq!(render("{% if whole_row %}yes{% endif %}").unwrap(), "yes");
        assert!(render("{% if whole_rows %}yes{% endif %}").is_err());
    }

    /// Jinja would let an imported macro read the parameters of the kernel that imports it.
    #[test]
    fn parts_use_only_their_arguments_and_the_bound_buffers() {
        let environment = ENVIRONMENT.as_ref().unwrap();
        let mut strays = Vec::new();
        for (name, source) in PARTS {
            for variable in environment.get_template(name).unwrap().undeclared_variables(false) {
                let is_own_macro = source.contains(&format!("macro {variable}("));
                if !is_own_macro && !["bound", "range"].contains(&variable.as_str()) {
                    strays.push(format!("`{variable}` in {name}"));
                }
            }
        }
        assert!(strays.is_empty(), "not arguments: {}", strays.join(", "));
    }
}
