//! Model references and verified downloads into the Hugging Face cache.
