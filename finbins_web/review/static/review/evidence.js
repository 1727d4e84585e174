// Loads the model's evidence, which is slower to compute than the rest of a case.
let abortController;

export async function loadEvidence(
  workbench,
  url = workbench.querySelector("[data-evidence-url]")?.dataset.evidenceUrl,
) {
  abortController?.abort();
  if (!url) return;
  abortController = new AbortController();
  const { signal } = abortController;
  const reasons = workbench.querySelector('[data-slot="reasons"]');
  if (reasons.querySelector("noscript")) reasons.replaceChildren(createMessage("Loading the evidence…"));
  try {
    const response = await fetch(url, { signal, headers: { "X-Partial": "true" } });
    if (!response.ok || !response.headers.has("X-Partial")) throw new Error(response.statusText);
    const fragment = new DOMParser().parseFromString(await response.text(), "text/html");
    reasons.replaceChildren();
    for (const element of fragment.querySelectorAll("[data-slot]")) {
      workbench.querySelector(`[data-slot="${element.dataset.slot}"]`).replaceWith(element);
    }
    highlightWords(workbench);
  } catch {
    if (!signal.aborted) reasons.replaceChildren(createMessage("The model's reasons could not be loaded."));
  }
}

function createMessage(textContent) {
  return Object.assign(document.createElement("p"), { className: "muted", textContent });
}

// Highlights the important words in the description, without changing the DOM.
function highlightWords(workbench) {
  const textNode = workbench.querySelector(".description")?.firstChild;
  const words = workbench.querySelector("[data-words]")?.dataset.words;
  CSS.highlights?.delete("important-words");
  if (!textNode || !words || !CSS.highlights) return;
  const tokenLists = words.split("|").map((word) => word.match(/[\p{L}\p{N}]+/gu));
  const pattern = tokenLists.filter(Boolean).map((tokens) => tokens.join("[^\\p{L}\\p{N}]+")).join("|");
  const matches = textNode.data.matchAll(new RegExp(`(?<![\\p{L}\\p{N}])(?:${pattern})\\p{L}{0,3}(?!\\p{L})`, "giu"));
  const ranges = [...matches].map(({ index, 0: word }) => {
    const range = new Range();
    range.setStart(textNode, index);
    range.setEnd(textNode, index + word.length);
    return range;
  });
  CSS.highlights.set("important-words", new Highlight(...ranges));
}
