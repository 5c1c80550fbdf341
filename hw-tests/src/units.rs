//! Reading the kernel's figures.

/// Bytes in a MiB.
pub const MIB: f64 = (1 << 20) as f64;

/// The number after `name` on the line that starts with it.
pub fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
