//! `weftline._native`, the extension module under the Python package. Requests and results cross as JSON text.
//!
//! Each call runs on a thread of its own, and Python only waits for the call's events. No thread that Rust starts
//! ever takes the GIL, so none can deadlock with the interpreter, even while the interpreter exits.

mod call;
mod error;
mod fork;
mod methods;
mod model;
mod open;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::io::Write;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use weftline::decide::Head;

    #[pymodule_export]
    use crate::call::{Call, next_callback};
    use crate::error::Failure;
    #[pymodule_export]
    use crate::model::Model;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Reads an image file as a `data:` URL.
    #[pyfunction]
    fn read_image(py: Python<'_>, path: PathBuf) -> Result<String, Failure> {
        py.detach(|| Ok(weftline::open_image(path)?.to_data_url()))
    }

    /// The name of the file for the head `name`, or `None` if no file can be named after it.
    #[pyfunction]
    fn head_file_name(name: &str) -> Option<String> {
        Head::file_name(name)
    }

    /// The name of the head in the file at `path`.
    #[pyfunction]
    fn head_name(path: PathBuf) -> String {
        Head::name_of_file(&path)
    }

    /// Runs the `weftline` command and returns its exit status. Only `weftline.__main__` may call this.
    #[pyfunction]
    #[allow(unsafe_code, reason = "device setup")]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| {
            // SAFETY: `__main__` starts no thread, and imports no module that does.
            let status = unsafe { weftline_cli::main(arguments) };
            // Only a program whose `main` is Rust's flushes this buffer at exit.
            drop(std::io::stdout().flush());
            status
        })
    }
}
