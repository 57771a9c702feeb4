//! A line plot, as SVG. It holds no text but its axes' numbers.

use plotters::prelude::*;

/// Told apart by most colour-blind readers too.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];
const SIZE: (u32, u32) = (480, 280);

pub(super) type Line = Vec<(f64, f64)>;
/// Writes a value on an axis.
pub(super) type Unit = fn(f64) -> String;

pub(super) fn css_colour(line: usize) -> String {
    let RGBColor(red, green, blue) = COLOURS[line % COLOURS.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Both axes start at 0, and the upright one ends at `top` if that is given.
pub(super) fn draw(lines: &[Line], [x_unit, y_unit]: [Unit; 2], top: Option<f64>) -> anyhow::Result<String> {
    let most = |of: fn(&(f64, f64)) -> f64| lines.iter().flatten().map(of).fold(1e-6, f64::max);
    let (right, top) = (most(|point| point.0) * 1.02, top.unwrap_or(most(|point| point.1) * 1.05));
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut frame = ChartBuilder::on(&area);
        frame.margin(10).margin_right(26).x_label_area_size(24).y_label_area_size(62);
        let mut chart = frame.build_cartesian_2d(0.0..right, 0.0..top)?;
        chart
            .configure_mesh()
            .x_labels(6)
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .axis_style(BLACK.mix(0.3))
            .label_style(("sans-serif", 16))
            .x_label_formatter(&|&x| x_unit(x))
            .y_label_formatter(&|&y| y_unit(y))
            .draw()?;
        for (line, colour) in lines.iter().zip(COLOURS.iter().cycle()) {
            let dot = if line.len() <= 16 { 3 } else { 0 };
            chart
                .draw_series(LineSeries::new(line.iter().copied(), colour.filled().stroke_width(2)).point_size(dot))?;
        }
        area.present()?;
    }
    Ok(svg)
}
