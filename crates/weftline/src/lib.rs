//! Run language models on the user's own GPU or CPU.
