// Polls the server, shows what it is loading, and passes new frames on to live.js.
// Gradio supplies `element` and `trigger`.
const POLL_MS = 250;
const part = (name) => element.querySelector(name);
let seen = "", loads = 0, dismissed = null, shown = null;

part(".cancel").onclick = () => trigger("stop");
part(".agree").onclick = () => trigger("apply");
part(".nano").onclick = () => trigger("submit");
part(".dismiss").onclick = () => (dismissed = part(".text").textContent);

function write(name, text) {
  if (part(name).textContent !== text) part(name).textContent = text;
}

function show(status) {
  const now = JSON.stringify([{ ...status, number: 0 }, dismissed]);
  if (now === shown) return;
  shown = now;
  if (status.busy) dismissed = null;
  write(".model", status.model ?? "No model is loaded");
  write(".text", status.text);
  part(".banner").hidden = !status.text || status.text === dismissed;
  part(".banner").classList.toggle("problem", status.failed);
  part("progress").hidden = part(".cancel").hidden = !status.busy;
  part(".agree").hidden = !status.asks;
  part(".nano").hidden = status.busy || status.model !== null;
  part(".dismiss").hidden = status.busy || status.model === null;
  if (status.share === null) part("progress").removeAttribute("value");
  else part("progress").value = status.share;
}

async function poll() {
  try {
    if (!document.hidden) {
      const { status, frame } = await (await fetch(`${location.origin}/news/poll?seen=${seen}`)).json();
      show(status);
      seen = status.number;
      if (frame !== undefined) {
        window.lagunaFrame = frame;
        window.dispatchEvent(new Event("laguna-frame"));
      }
      if (status.loads !== loads) trigger("select");
      loads = status.loads;
    }
  } catch {
    const text = "The app does not answer. Your chats are kept in this browser.";
    show({ text, share: null, busy: false, failed: true, model: part(".model").textContent });
    seen = "";
  }
  setTimeout(poll, POLL_MS);
}
poll();
