//! Reads the load options that JavaScript passes as JSON.

use wasm_bindgen::prelude::*;
use weftline::LoadOptions;
use weftline::protocol::JsonRequest;

use crate::bridge::{Result, parse};

/// Refuses wrong load options, so that nothing is downloaded for a load that would fail.
#[wasm_bindgen(js_name = checkOptions)]
pub fn check_options(options: &str) -> Result<(), JsValue> {
    read_options(options)?;
    Ok(())
}

/// Reads the load options. An unknown option is refused, and an error names the option at fault.
pub fn read_options(text: &str) -> Result<LoadOptions> {
    let mut json = JsonRequest::new(parse(text)?)?;
    let options = json.take()?;
    json.refuse_unread()?;
    Ok(options)
}
