//! Model definitions, loading and scheduling over any Weftline backend.
