//! Property tests that hold any Weftline backend against the reference.
