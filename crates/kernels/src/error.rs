//! The errors of building, compiling and running a program.

/// The result of building a program or running it.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program could not be built, compiled or run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape does not fit, or is beyond a limit.
    #[error("{0}")]
    Shape(String),
    /// A step or an upload breaks the rules of the backend interface. Nothing was run.
    #[error("invalid step: {0}")]
    Step(String),
    /// The program is valid, but this device cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// The machine has no GPU adapter.
    #[error("no GPU adapter was found; install a Vulkan, Metal or DX12 driver")]
    NoGpu,
    /// Memory ran out while allocating the named thing. The runner stays usable.
    #[error("out of memory for {0}; use a smaller model or context")]
    OutOfMemory(String),
    /// The device is lost, and every later call to the runner fails too.
    #[error("the device was lost ({0}); load the model again")]
    DeviceLost(String),
    /// The device or its driver reported another failure.
    #[error("the device failed: {0}")]
    Device(String),
}

/// Returns an error of the given kind, with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
