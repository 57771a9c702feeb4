//! Go's durations and Kubernetes' quantities.

use std::time::Duration;

use kvloom_route::Seconds;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Such as `1m30s`. As a limit, zero is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Time(pub Duration);

impl Time {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// The limit, or `Duration::MAX` if there is none.
    pub fn duration(self) -> Duration {
        self.positive().unwrap_or(Duration::MAX)
    }

    pub fn positive(self) -> Option<Duration> {
        Some(self.0).filter(|time| !time.is_zero())
    }

    pub(crate) fn limit(self) -> Seconds {
        self.positive().map_or(Seconds::INFINITY, |time| time.as_secs_f64())
    }
}

impl TryFrom<Value> for Time {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = if value == 0 || value == "" { Some("0s") } else { value.as_str() };
        let time = text.and_then(|text| humantime::parse_duration(text).ok());
        time.map(Self).ok_or_else(|| format!("{value} is not a duration, such as 200ms or 1m30s"))
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        humantime::format_duration(time.0).to_string().replace(' ', "")
    }
}

/// Such as `5000`, `1k` or `10Gi`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub(crate) struct Quantity(pub u64);

impl TryFrom<Value> for Quantity {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let scaled = |text: &str| {
            let (text, base) = text.strip_suffix('i').map_or((text, 1000_f64), |text| (text, 1024.0));
            let mut prefixes = (1..).zip([if base == 1024.0 { 'K' } else { 'k' }, 'M', 'G', 'T', 'P', 'E']);
            let (power, number) = prefixes.find_map(|(power, prefix)| Some((power, text.strip_suffix(prefix)?)))?;
            Some(number.parse::<f64>().ok()? * base.powi(power))
        };
        let number =
            value.as_f64().or_else(|| value.as_str().and_then(|text| text.parse().ok().or_else(|| scaled(text))));
        let number = number.filter(|number| number.is_finite() && *number >= 0.0);
        number
            .map(|number| Self(number.ceil() as u64))
            .ok_or_else(|| format!("{value} is not a quantity, such as 1k or 10Gi"))
    }
}
