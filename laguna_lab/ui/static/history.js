// Keeps each conversation in this browser's own storage. `props.value` is the open one, as JSON.
// Gradio supplies `element`, `props`, `trigger` and `watch`.
const PREFIX = "laguna-lab chat ", OPEN = "laguna-lab open chat";
const part = (name) => element.querySelector(name);

function parse(text) {
  try {
    const chat = JSON.parse(text);
    return typeof chat.exchanges[0].question === "string" ? chat : null;
  } catch {
    return null;
  }
}

function list() {
  const open = parse(props.value);
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const chats = keys.map((key) => parse(localStorage[key])).filter(Boolean).sort((a, b) => b.time - a.time);
  const options = chats.map((chat) => new Option(chat.exchanges[0].question.slice(0, 70), chat.id));
  part("select").replaceChildren(new Option(`New chat (${chats.length} saved in this browser)`, ""), ...options);
  part("select").value = open?.id ?? "";
  for (const control of element.querySelectorAll("select, button")) control.disabled = Boolean(open?.busy);
  part(".delete").disabled ||= !open;
}

function save() {
  const chat = parse(props.value);
  try {
    if (chat) {
      const { time, ...before } = parse(localStorage[PREFIX + chat.id]) ?? {}, now = { ...chat, busy: false };
      const changed = JSON.stringify(before) !== JSON.stringify(now); // only looking does not reorder the list
      if (changed) localStorage[PREFIX + chat.id] = JSON.stringify({ time: Date.now(), ...now });
      sessionStorage[OPEN] = PREFIX + chat.id;
    } else if (props.value) {
      localStorage.removeItem(PREFIX + JSON.parse(props.value).id); // its first message was refused
    }
    part(".problem").hidden = true;
  } catch {
    part(".problem").hidden = false;
  }
  list();
}

function open(id) {
  sessionStorage[OPEN] = PREFIX + id;
  trigger("select"); // chat.py reads it from there, as it does when the page loads
}

part("select").onchange = (event) => open(event.target.value);
part(".new").onclick = () => open("");
part(".delete").onclick = () => {
  if (!confirm("Delete this chat?")) return;
  localStorage.removeItem(PREFIX + parse(props.value).id);
  open("");
};
watch("value", save);
window.addEventListener("storage", list); // another tab saved one
list();

// A question is shown inside a code fence, which keeps it as it was typed. Its editor should not show the fence.
new MutationObserver(() => {
  const editor = document.querySelector("#chat textarea");
  const question = editor?.value.match(/^(`{3,})verbatim\n(.*)\n\1$/s)?.[2];
  if (question === undefined) return;
  editor.value = question;
  editor.dispatchEvent(new Event("input", { bubbles: true }));
}).observe(element.closest("#talk"), { childList: true, subtree: true });
