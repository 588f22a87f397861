//! Switches between untimed attempts at the product of a few rows: `WEFTLINE_TUNE=wide,chain`.

use std::sync::LazyLock;

const SETTINGS: [&str; 6] = ["tall", "wide", "chain", "chain_all", "inline", "subgroups"];

static CHOSEN: LazyLock<Vec<String>> = LazyLock::new(|| {
    let text = std::env::var("WEFTLINE_TUNE").unwrap_or_default();
    text.split(',').filter(|word| !word.is_empty()).map(String::from).collect()
});

pub fn check() -> weftline_kernels::Result<()> {
    CHOSEN.iter().find(|word| !SETTINGS.contains(&word.as_str())).map_or(Ok(()), |word| {
        Err(weftline_kernels::Error::Unsupported(format!("WEFTLINE_TUNE has {SETTINGS:?}, not `{word}`")))
    })
}

pub fn tuned(setting: &str) -> bool {
    CHOSEN.iter().any(|word| word == setting)
}
