//! Keeping a version's secrets out of its logs.

use hotbed_protocol::Secret;

const MASK: &str = "[secret]";
/// A shorter line of a secret that has several, such as a brace, gives nothing away.
const SHORTEST_LINE: usize = 4;
/// A runner cuts long lines into pieces of at least this many bytes.
const CUT_LINE: usize = 4000;
/// The least of a secret's end that is masked at the start of a line, which may be such a piece.
const SHORTEST_END: usize = 6;

/// Finds secrets as they are, line by line, and as JSON would escape them. Any other encoding gets past it.
#[derive(Default)]
pub(crate) struct Redactor(Vec<String>);

impl Redactor {
    pub(crate) fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        let mut forms = Vec::new();
        for secret in secrets.into_iter().map(|secret| secret.expose().trim()) {
            for line in
                secret.split(['\n', '\r']).map(str::trim).filter(|line| line.len() >= SHORTEST_LINE.min(secret.len()))
            {
                let quoted = serde_json::json!(line).to_string();
                forms.extend([
                    line.replace(|c: char| c.is_control() && c != '\t', ""),
                    quoted[1..quoted.len() - 1].into(),
                ]);
            }
        }
        forms.retain(|form| !form.is_empty());
        forms.sort();
        forms.dedup();
        Self(forms)
    }

    pub(crate) fn clean(&self, line: String) -> String {
        if self.0.is_empty() {
            return line;
        }
        let mut hidden = vec![false; line.len()];
        for form in &self.0 {
            line.match_indices(form.as_str()).for_each(|(at, _)| hidden[at..at + form.len()].fill(true));
            let (line, form) = (line.as_bytes(), form.as_bytes());
            let lengths = || (1..form.len().min(line.len() + 1)).rev();
            let start = lengths().take_while(|&len| len >= SHORTEST_END).find(|&len| form.ends_with(&line[..len]));
            let end = lengths().take_while(|_| line.len() >= CUT_LINE).find(|&len| line.ends_with(&form[..len]));
            hidden[..start.unwrap_or(0)].fill(true);
            hidden[line.len() - end.unwrap_or(0)..].fill(true);
        }
        let mut clean = String::new();
        for (at, c) in line.char_indices() {
            match hidden[at] {
                false => clean.push(c),
                true if at > 0 && hidden[at - 1] => {}
                true => clean.push_str(MASK),
            }
        }
        clean
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_whole_by_line_escaped_overlapping_and_across_a_cut() {
        let secrets = ["hunter2-é-long-enough", "enough said", "{\n  line one\r\nsay \"two\"\n}", ""]
            .map(|it| Secret::from(it.to_owned()));
        let clean = |line: &str| Redactor::new(&secrets).clean(line.into());
        assert_eq!(clean("a hunter2-é-long-enough said b {}"), "a [secret] b {}");
        assert_eq!(clean(r#"key="line one\nsay \"two\"""#), r#"key="[secret]\n[secret]""#);
        assert_eq!(clean(&format!("{}hunter2-é", "x".repeat(CUT_LINE))), format!("{}[secret]", "x".repeat(CUT_LINE)));
        assert_eq!(clean("-long-enough and more, hunt"), "[secret] and more, hunt");
    }
}
