//! The short causal convolution of recurrent layers.

use weftline_kernels::{Activation, MAX_TAPS, Op, Value};

use crate::model::Result;
use crate::model::builder::Builder;

/// Convolves each channel of `x` with its taps in `name`, whose number the key `taps` gives.
pub fn convolve(
    net: &mut Builder,
    x: Value,
    name: &str,
    taps: &str,
    activation: Activation,
) -> Result<Value> {
    let taps = net.within(taps, None, 2..=MAX_TAPS)?;
    let channels = net.width(x);
    let weight = net.taps(&format!("{name}.weight"), taps, channels)?;
    let state = net.state(&[taps - 1, channels])?;
    net.push(Op::Conv { x, weight, state, activation })
}
