//! The headline ratios as an SVG bar chart.

/// These two read on both white and near black, so the chart needs no background and no theme.
const INK: &str = "#768390";
const FILL: &str = "#2f81f7";
const WIDTH: f64 = 820.0;
const LEFT: f64 = 400.0;
const LONGEST: f64 = 360.0;
const TOP: usize = 36;
const PITCH: usize = 28;

pub struct Bar {
    pub label: String,
    pub ratio: f64,
}

pub fn draw(bars: &[Bar]) -> String {
    let scale = LONGEST / bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let (bottom, peer) = (TOP + bars.len() * PITCH, LEFT + scale);
    let row = |(index, Bar { label, ratio }): (usize, &Bar)| {
        let (y, length) = (TOP + index * PITCH, ratio.max(0.0) * scale);
        format!(
            r#"<g transform="translate(0 {y})">
  <text x="{LEFT}" dx="-10" y="14" text-anchor="end">{label}</text>
  <rect x="{LEFT}" width="{length:.1}" height="18" fill="{FILL}"/>
  <text x="{WIDTH}" dx="-10" y="14" text-anchor="end" font-weight="bold">{ratio:.2}</text>
</g>
"#
        )
    };
    let rows: String = bars.iter().enumerate().map(row).collect();
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom}" font-family="sans-serif" font-size="13" fill="{INK}">
<title>What a packet costs with rolewall, as a share of what it costs with a peer</title>
<text x="10" y="18" font-weight="bold">A packet's cost: shorter is better</text>
<text x="{peer:.1}" y="18" text-anchor="middle">peer</text>
<path d="M{peer:.1} 24V{bottom}" stroke="{INK}" stroke-dasharray="3"/>
{rows}</svg>
"#
    )
}
