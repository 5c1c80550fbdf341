//! Line charts as SVG.

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = 530.0;
const TOP: f64 = 45.0;
const BOTTOM: f64 = 325.0;

/// Colours that stay distinct with common colour blindness.
const COLOURS: [&str; 5] = ["#0072b2", "#56b4e9", "#d55e00", "#009e73", "#cc79a7"];

/// A chart. Its texts must need no XML escaping.
pub struct Plot {
    pub title: String,
    pub x_label: &'static str,
    pub y_label: &'static str,
    pub y_axis: Axis,
    pub series: Vec<Series>,
}

/// One line.
pub struct Series {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
}

/// How values are spread along an axis.
#[derive(Clone, Copy)]
pub enum Axis {
    /// From zero.
    Linear,
    Logarithmic,
}

impl Axis {
    /// At least two round values that enclose `low..=high`.
    fn ticks(self, low: f64, high: f64) -> Vec<f64> {
        match self {
            Self::Linear => {
                let high = high.max(1.0);
                let unit = 10_f64.powf((high / 5.0).log10().floor());
                let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * unit * 5.0 >= high).unwrap_or(10.0) * unit;
                (0..=(high / step).ceil() as u32).map(|index| f64::from(index) * step).collect()
            }
            Self::Logarithmic => {
                let first = low.max(0.1).log10().floor() as i32;
                (first..=(high.log10().ceil() as i32).max(first + 1)).map(|power| 10_f64.powi(power)).collect()
            }
        }
    }

    /// Where `value` lies between the first tick and the last, from 0 to 1.
    fn share(self, ticks: &[f64], value: f64) -> f64 {
        let (first, last) = (ticks[0], ticks[ticks.len() - 1]);
        match self {
            Self::Linear => value / last,
            Self::Logarithmic => (value / first).ln() / (last / first).ln(),
        }
    }
}

impl Plot {
    /// The picture, unless there are no points.
    pub fn svg(&self) -> Option<String> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x_ticks = Axis::Linear.ticks(0.0, points().map(|point| point.0).reduce(f64::max)?);
        let values = || points().map(|point| point.1);
        let y_ticks = self.y_axis.ticks(values().reduce(f64::min)?, values().reduce(f64::max)?);
        let x = |value| LEFT + (RIGHT - LEFT) * Axis::Linear.share(&x_ticks, value);
        let y = |value| BOTTOM - (BOTTOM - TOP) * self.y_axis.share(&y_ticks, value);

        let mut parts = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {}>"#,
                r#"font-family="sans-serif" font-size="13""#
            ),
            format!(r#"<title>{}</title><rect width="100%" height="100%" fill="white"/>"#, self.title),
            format!(r#"<text x="{LEFT}" y="25" font-size="16" font-weight="bold">{}</text>"#, self.title),
            text((LEFT + RIGHT) / 2.0, HEIGHT - 12.0, "middle", self.x_label),
            format!(r#"<g transform="rotate(-90)">{}</g>"#, text(-(TOP + BOTTOM) / 2.0, 20.0, "middle", self.y_label)),
        ];
        let round = |tick: f64| ((tick * 100.0).round() / 100.0).to_string();
        for &tick in &y_ticks {
            parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(tick)));
            parts.push(text(LEFT - 8.0, y(tick) + 4.0, "end", &round(tick)));
        }
        parts.extend(x_ticks.iter().map(|&tick| text(x(tick), BOTTOM + 20.0, "middle", &round(tick))));

        let drawn = self.series.iter().zip(COLOURS).filter(|(series, _)| !series.points.is_empty());
        for (index, (series, colour)) in drawn.enumerate() {
            let dot = |x: f64, y: f64| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#);
            let line: Vec<_> =
                series.points.iter().map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1))).collect();
            let line = line.join(" ");
            parts.push(format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
            parts.extend(series.points.iter().map(|point| dot(x(point.0), y(point.1))));
            let legend = TOP + 10.0 + 22.0 * index as f64;
            parts.extend([dot(RIGHT + 28.0, legend), text(RIGHT + 40.0, legend + 4.0, "start", series.name)]);
        }
        Some(parts.join("\n") + "\n</svg>\n")
    }
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{content}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_falls_inside_its_axis() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..1000 {
            let low = 10_f64.powf(random.f64() * 4.0 - 1.0);
            let high = low * 10_f64.powi(random.i32(0..3));
            for axis in [Axis::Linear, Axis::Logarithmic] {
                let ticks = axis.ticks(low, high);
                assert!((2..=6).contains(&ticks.len()), "{ticks:?}");
                assert!(axis.share(&ticks, low) >= 0.0 && axis.share(&ticks, high) <= 1.0, "{low} {high} {ticks:?}");
            }
        }
    }
}
