//! The plans and steps that Weftline asks a backend to run.
