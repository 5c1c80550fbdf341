//! Text for people to read.

/// Whether a terminal may act on `character` rather than show it: the C0 and C1 controls but for tab, and
/// whatever breaks a line or reorders its text.
pub fn drives_terminal(character: char) -> bool {
    let reorders =
        matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || (character.is_control() && character != '\t')
}

/// `text` as one line that is safe to show, with each character that [`drives_terminal`] written as its escape.
pub fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if drives_terminal(character) { safe.extend(character.escape_default()) } else { safe.push(character) }
    }
    safe
}

/// The text of an error's innermost cause, which says what happened. The layers around it only name libraries.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_ordinary_text_is_kept() {
        for (text, shown) in [
            ("\x1b]0;title\x07", r"\u{1b}]0;title\u{7}"),
            ("\u{9b}2J", r"\u{9b}2J"),
            ("real\rfake\n", r"real\rfake\n"),
            ("a\u{202e}b\x7f\x08", r"a\u{202e}b\u{7f}\u{8}"),
            ("größe\t日本 \\ \"x\" 👩‍🔧", "größe\t日本 \\ \"x\" 👩‍🔧"),
        ] {
            assert_eq!(inert(text), shown);
            assert_eq!(inert(shown), shown);
        }
    }
}
