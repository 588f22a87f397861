//! Chat messages and a model's own Jinja template.
