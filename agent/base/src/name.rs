//! Which names are safe to put into a request's path, a file's name or a configuration.

/// Whether `text` is not empty, and has only ASCII letters, digits and the characters of `others`.
pub fn is_made_of(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

/// Whether `text` can only mean one visible entry of a folder, or one segment of a URL's path.
pub fn is_path_segment(text: &str) -> bool {
    is_made_of(text, "-._") && !text.starts_with(['-', '.', '_'])
}

/// Lower-case letters, digits and the characters of `inner`, with a letter or digit at each end.
pub fn is_lower_case(text: &str, inner: &str) -> bool {
    is_made_of(text, inner) && text.trim_matches(|c| inner.contains(c)) == text.to_ascii_lowercase()
}

/// An RFC 1123 label, such as a namespace's name.
pub fn is_label(text: &str) -> bool {
    text.len() <= 63 && is_lower_case(text, "-")
}

/// An RFC 1123 subdomain as Kubernetes reads it, which is what most objects' names must be.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|part| is_lower_case(part, "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_leave_its_folder_or_namespace() {
        for name in ["", ".", "..", "../a", "a/b", "/a", ".a", "-a", "a%2Fb", "a?watch=1", "a\\b", "a\n", "é"] {
            assert!(!is_path_segment(name) && !is_subdomain(name) && !is_label(name), "{name}");
        }
        assert!(is_path_segment("0a1B-x86_64.48.cwasm"));
    }

    #[test]
    fn labels_and_subdomains_are_those_of_kubernetes() {
        let (long, too_long) = ("a".repeat(64), "a".repeat(254));
        for (name, label, subdomain) in [
            ("1-a", true, true),
            ("tls.example-1", false, true),
            (&long, false, true),
            (&too_long, false, false),
            ("aB", false, false),
            ("a-", false, false),
            ("a..b", false, false),
            ("a_b", false, false),
        ] {
            assert_eq!((is_label(name), is_subdomain(name)), (label, subdomain), "{name}");
        }
    }
}
