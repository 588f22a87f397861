//! Answering requests.

use std::borrow::Cow;

use futures_util::{Stream, StreamExt, stream};

use crate::decider::QueueShare;
use crate::error::refuse;
use crate::json::{self, join};
use crate::probe::{self, Probe, Reading};
use crate::profile::Layout;
use crate::request::path;
use crate::{
    Answer, Clip, Decider, Dropped, Error, Head, Kind, Mark, Method, Named, Prompt, Question, Questions,
    Request, Response, Result, Usage, clip, labels,
};

/// Below this, the model would have replied with something else nearly every time.
pub(crate) const LOW_LABEL_MASS: f64 = 0.05;

/// Of all the prompts of a request, each of which holds the state.
const MAX_PROMPT_BYTES: usize = 64 << 20;

/// The keys of a head's file that say which task it learnt. It goes on answering that task, whatever is asked.
const TASK_KEYS: [&str; 4] = ["profile", "type", "question", "labels"];

/// How one question is answered.
pub(crate) struct Plan<'a> {
    pub id: &'a str,
    pub question: &'a Question,
    pub layout: &'a Layout,
    pub logits: bool,
    pub head: Option<&'a Head>,
}

impl Decider {
    /// Answers every question of `request`. Its state is evaluated once.
    pub async fn ask(&self, request: &Request) -> Result<Response> {
        self.ask_within(request, self.share_queue(1)).await
    }

    async fn ask_within(&self, request: &Request, share: QueueShare) -> Result<Response> {
        let mut warnings = Vec::new();
        let plans = self.plans(&request.questions, &mut warnings)?;
        let (probes, clipped) = self.probes(&request.state, request.clip, &plans)?;
        let (readings, input_tokens) = probe::read(self, &probes, share).await?;
        let mut answers = Vec::new();
        for ((plan, probe), reading) in plans.iter().zip(&probes).zip(&readings) {
            let answer = plan.answer(probe, reading);
            let by_logits = answer.logits.as_deref().unwrap_or(&answer);
            if by_logits.label_mass.is_some_and(|mass| mass < LOW_LABEL_MASS) {
                warnings.push(low_mass(&path(plan.id)));
            }
            answers.push((plan.id.to_owned(), answer));
        }
        let usage = Usage { input_tokens, output_tokens: 0 };
        Ok(Response { model: self.info.name.clone(), answers: Named(answers), usage, clipped, warnings })
    }

    /// Answers many requests, several in each batch, in their order. One that fails does not stop the rest.
    pub fn ask_all(
        &self,
        requests: impl IntoIterator<Item = Request>,
    ) -> impl Stream<Item = Result<Response>> {
        let requests = requests.into_iter();
        let (_, most_requests) = requests.size_hint();
        let share = self.share_queue(most_requests.unwrap_or(usize::MAX));
        stream::iter(requests)
            .map(move |request| async move { self.ask_within(&request, share).await })
            .buffered(share.states)
    }

    /// The prompt that [`ask`](Self::ask) would evaluate for each question. Nothing is run.
    pub fn prompts(&self, request: &Request) -> Result<Named<Prompt>> {
        let plans = self.plans(&request.questions, &mut Vec::new())?;
        let (probes, _) = self.probes(&request.state, request.clip, &plans)?;
        Ok(plans.iter().zip(probes).map(|(plan, probe)| (plan.id, probe.prompt)).collect())
    }

    fn plans<'a>(&'a self, questions: &'a Questions, warnings: &mut Vec<String>) -> Result<Vec<Plan<'a>>> {
        questions.check()?;
        questions.iter().map(|(id, question)| self.plan(id, question, warnings)).collect()
    }

    fn plan<'a>(
        &'a self,
        id: &'a str,
        question: &'a Question,
        warnings: &mut Vec<String>,
    ) -> Result<Plan<'a>> {
        let path = path(id);
        let layout = self.profile.0.layout(question.kind);
        let named = question.head.as_deref().or(self.heads.contains_key(id).then_some(id));
        let method = question.method.unwrap_or(if named.is_some() { Method::Head } else { layout.method });
        let name = named.unwrap_or(if question.kind == Kind::Score { "head_score" } else { "head" });
        let head = match self.heads.get(name) {
            _ if method == Method::Logits => None,
            Some(head) => Some(&**head),
            None => {
                let loaded: Vec<_> = self.heads().collect();
                let problem = format!(
                    "needs the head {name:?}, but those loaded are {loaded:?}; load it, or use logits"
                );
                return refuse(join(&path, "head"), problem);
            }
        };
        if question.kind == Kind::Choice && question.outcomes.len() > 1 && head.is_some_and(Head::is_linear) {
            return refuse(
                join(&path, "head"),
                format!("is {name:?}, which cannot tell options apart; fit a choice"),
            );
        }
        if let Some(head) = head {
            let is_found_by_id = question.head.is_none() && name == id;
            for (key, here) in self.origin(question) {
                let Some(fitted) = head.origin.get(&key).filter(|&fitted| *fitted != here) else { continue };
                let mismatch =
                    format!("the head {name:?} was fitted with {key} {fitted}, not {here}; fit it again");
                if is_found_by_id && TASK_KEYS.contains(&key.as_str()) {
                    return refuse(
                        path,
                        format!("cannot be answered, since {mismatch}, or name it in `head`"),
                    );
                }
                warnings.push(format!("{path}: {mismatch}"));
            }
        }
        let logits = method != Method::Head;
        let cuts = [(&question.head_cuts, head.is_some()), (&question.logit_cuts, logits)];
        let mut given = cuts.into_iter().filter(|(cuts, _)| cuts.is_some()).peekable();
        if given.peek().is_some() && given.all(|(_, runs)| !runs) {
            warnings.push(format!("{path}: its cuts are for another method than the one that answers it"));
        }
        let instructions = json::text(&question.instructions);
        if !layout.prompt.contains("{instructions}") && !layout.prompt.contains(instructions.trim()) {
            warnings
                .push(format!("{path}: the profile asks its own fixed question, and not these instructions"));
        }
        Ok(Plan { id, question, layout, logits, head })
    }

    fn probes(
        &self,
        state: &str,
        cut: Option<Clip>,
        plans: &[Plan],
    ) -> Result<(Vec<Probe>, Option<Dropped>)> {
        let context = self.engine.context();
        let mut budget = cut.map(|cut| match cut {
            Clip::Tokens(tokens) => tokens,
            Clip::ToContext => context as usize,
        });
        loop {
            let (text, dropped) =
                budget.map_or((Cow::from(state), None), |n| clip(state, n, &self.tokenizer));
            let probes = self.probe_all(plans, &text);
            let fits_context = cut == Some(Clip::ToContext);
            let room = match probes {
                Err(Error::TooLong { tokens, .. }) if fits_context => {
                    (self.tokenizer.encode(&text).len() + context as usize).saturating_sub(tokens)
                }
                // The state has at most one context of tokens, so a question has more.
                Err(Error::FarTooLong { .. }) if fits_context => 0,
                _ => return Ok((probes?, dropped)),
            };
            if room == 0 {
                return refuse("questions", format!("leave no room in a context of {context}; raise it"));
            }
            budget = Some(room);
        }
    }

    fn probe_all(&self, plans: &[Plan], state: &str) -> Result<Vec<Probe>> {
        let mut probes = Vec::new();
        let mut bytes = 0;
        for (later, plan) in (0..plans.len()).rev().zip(plans) {
            let probe = self.probe(plan, state)?;
            bytes += probe.prompt.text.len();
            if state.len().saturating_mul(later).saturating_add(bytes) > MAX_PROMPT_BYTES {
                return refuse(
                    "questions",
                    format!("make over {MAX_PROMPT_BYTES} bytes of prompts; ask fewer"),
                );
            }
            probes.push(probe);
        }
        Ok(probes)
    }

    pub(crate) fn probe(&self, plan: &Plan, state: &str) -> Result<Probe> {
        let Plan { question, layout, .. } = plan;
        let rules = &self.profile.0;
        let criteria = || join(&path(plan.id), "criteria");
        let is_held = |tag: &&String| question.labels().any(|label| label.contains(*tag));
        if let Some(tag) = rules.forbidden_in_labels.iter().find(is_held) {
            return refuse(criteria(), format!("has an option that holds {tag}, which this profile forbids"));
        }
        if let Some(levels) = layout.levels.filter(|&levels| plan.logits && levels != question.outcomes.len())
        {
            return refuse(
                criteria(),
                format!("must have {levels} levels to be read by logits in this profile"),
            );
        }

        let state = if rules.trim { state.trim() } else { state };
        let context = self.engine.context();
        let frame = self.frame.as_ref().map_err(Clone::clone)?;
        let prompt = frame.prompt(layout, state, question, &self.tokenizer, context)?;
        let spellings = match plan.logits {
            false => Vec::new(),
            true => labels::spell(question.labels(), &prompt, rules.first_tokens, &self.tokenizer).or_else(
                |index| {
                    let label = &question.outcomes[index].0;
                    refuse(
                        criteria(),
                        format!("has the option {label:?}, whose tokens do not set it apart; rename it"),
                    )
                },
            )?,
        };
        let marks = plan.head.map_or(Vec::new(), |head| {
            let a = if head.mark == Mark::State { prompt.state } else { prompt.decide };
            match question.kind {
                Kind::Choice => [&[a], &prompt.options[..]].concat(),
                // Any second state gives the same, and nothing after the last mark is evaluated.
                _ if head.is_linear() => vec![a, a],
                _ => vec![a, prompt.ids.len().saturating_sub(1) as u32],
            }
        });
        let probe = Probe { prompt, marks, spellings };
        match probe.length() {
            tokens if tokens > context as usize => {
                Err(Error::TooLong { field: "state".into(), tokens, context })
            }
            _ => Ok(probe),
        }
    }
}

impl Plan<'_> {
    pub fn answer(&self, probe: &Probe, reading: &Reading) -> Answer {
        let by_logits = || {
            let logs =
                labels::log_probabilities(&probe.spellings, &reading.logs, self.question.outcomes.len());
            Answer::by_logits(self.question, &logs)
        };
        let Some(head) = self.head else { return by_logits() };
        let answer = Answer::by_head(self.question, &head.raws(&reading.hidden[0], &reading.hidden[1..]));
        Answer { logits: self.logits.then(|| Box::new(by_logits())), ..answer }
    }
}

pub(crate) fn low_mass(field: &str) -> String {
    let percent = LOW_LABEL_MASS * 100.0;
    format!("{field}: the model gave the labels under {percent:.0}% (`label_mass`); reword it, or fit a head")
}
