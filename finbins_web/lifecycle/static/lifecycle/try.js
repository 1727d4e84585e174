// Requests predictions on input: one request at a time, and always one for the final text.
const form = document.querySelector("#try");
const output = document.querySelector("#prediction");
let isRequesting = false;
let isStale = false;

async function updatePrediction() {
  isStale = true;
  if (isRequesting) return;
  isRequesting = true;
  output.setAttribute("aria-busy", "true");
  while (isStale) {
    isStale = false;
    try {
      const request = { method: "POST", body: new FormData(form), headers: { "X-Partial": "1" } };
      const response = await fetch(form.action, request);
      if (!response.ok || response.redirected) throw new Error(response.statusText);
      output.innerHTML = await response.text();
    } catch {
      output.textContent = "The prediction request failed. Reload the page, and try again.";
    }
  }
  output.removeAttribute("aria-busy");
  isRequesting = false;
}

form.addEventListener("input", updatePrediction);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  updatePrediction();
});
