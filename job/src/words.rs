//! Formats tensor names, ranks and ratios for the messages of findings.

use std::collections::BTreeMap;

use shardcheck_report::base::figures::amount;

const MOST_NAMED: usize = 4;

/// The name with `*` for each layer's number.
pub fn family(name: &str) -> String {
    let words = name.split('.').map(|word| if word.parse::<u64>().is_ok() { "*" } else { word });
    words.collect::<Vec<_>>().join(".")
}

/// Names that differ only in a layer's number become one, such as `blocks.*.mlp.weight`.
pub fn families<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut families: Vec<(String, &str, bool)> = Vec::new();
    for name in names {
        let family = family(name);
        match families.iter_mut().find(|(known, ..)| *known == family) {
            Some((_, first, is_many)) => *is_many |= *first != name,
            None => families.push((family, name, false)),
        }
    }
    let name = |(family, first, is_many): (String, &str, bool)| match is_many {
        true => family,
        false => first.to_owned(),
    };
    families.into_iter().map(name).collect()
}

/// Joins items as `a, b and c`. A long list becomes its first items and a count.
pub fn list(items: &[String]) -> String {
    match items {
        [] => String::new(),
        [one] => one.clone(),
        [most @ .., last] if items.len() <= MOST_NAMED => format!("{} and {last}", most.join(", ")),
        _ => {
            let named = MOST_NAMED - 1;
            format!("{} and {} more", items[..named].join(", "), items.len() - named)
        }
    }
}

pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    list(&families(names))
}

/// The topic of a cause: the pattern, and the first tensor's name. The name keeps `--known` from
/// excusing the same mistake elsewhere in the model.
pub fn topic<'a>(pattern: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let first = families(names).into_iter().next().unwrap_or_default();
    let plain =
        |each: char| if each.is_alphanumeric() || "._*".contains(each) { each } else { '-' };
    format!("{pattern}-{}", first.chars().map(plain).collect::<String>())
}

/// Formats sorted ranks as `rank 0`, `ranks 0 and 2` or `ranks 1 to 7`.
pub fn ranks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first} to {last}")],
        _ => run.iter().map(u32::to_string).collect(),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, list(&runs.collect::<Vec<_>>()))
}

/// `part` as a percentage of `whole`.
pub fn percent(part: f64, whole: f64) -> String {
    let percent = 100.0 * part / whole;
    if percent.is_finite() { format!("{}%", amount(percent)) } else { "any amount".to_owned() }
}

/// Formats a number with three significant digits.
pub fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if value.abs() >= 1000.0 { amount(value) } else { rounded.to_string() }
}

/// Whether two factors agree within the relative tolerance `share`.
pub fn is_near(factor: f64, other: f64, share: f64) -> bool {
    (factor / other - 1.0).abs() <= share
}

/// Whether a norm is one that someone would clip to, such as 1, 0.3 or 0.25.
pub fn is_round(norm: f64, share: f64) -> bool {
    let leading = norm / 10f64.powf(norm.log10().floor());
    [leading.round(), 1.5, 2.5].into_iter().any(|round| is_near(leading, round, share))
}

/// Describes a factor that equals the size of a group of ranks, or its reciprocal.
pub fn group_factor(factor: f64, sizes: &BTreeMap<u32, String>, share: f64) -> Option<String> {
    sizes.iter().find_map(|(&size, group)| {
        if is_near(factor, size.into(), share) {
            Some(format!("{size} times the right value, which is {group}"))
        } else {
            is_near(1.0 / factor, size.into(), share)
                .then(|| format!("1/{size} of the right value, and {size} is {group}"))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_grouped_across_layers_only_where_there_are_several() {
        let all = ["b.0.q", "b.1.q", "b.1.k", "head", "b.1.k"];
        assert_eq!(names(all), "b.*.q, b.1.k and head");
        assert_eq!(names(["a", "b", "c", "d", "e"]), "a, b, c and 2 more");
        assert_eq!(topic("unreduced", ["Net#2:b.0.q", "Net#2:b.1.q"]), "unreduced-Net-2-b.*.q");
    }
}
