//! The names of head files. The head `NAME` is stored as `NAME.bin`.

use std::path::Path;

use crate::Head;

impl Head {
    /// The name of the file for the head `name`. A character that some system forbids in a file's name is
    /// percent-encoded.
    ///
    /// Returns `None` if [`name_of_file`](Self::name_of_file) would not give `name` back, because `name` is empty or
    /// already holds such an escape.
    pub fn file_name(name: &str) -> Option<String> {
        let mut file_name = format!("{name}.bin");
        for (character, escape) in escapes() {
            file_name = file_name.replace(character, &escape);
        }
        (Self::name_of_file(Path::new(&file_name)) == name).then_some(file_name)
    }

    /// The name of the head in the file at `path`. This undoes [`file_name`](Self::file_name).
    pub fn name_of_file(path: &Path) -> String {
        let mut name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        for (character, escape) in escapes() {
            name = name.replace(&escape, &character.to_string());
        }
        name
    }
}

fn escapes() -> impl Iterator<Item = (char, String)> {
    let forbidden = ('\0'..' ').chain(r#"/\:*?"<>|"#.chars());
    forbidden.map(|character| (character, format!("%{:02X}", u32::from(character))))
}
