// The open chat's system prompt, under the button that unfolds it and the other settings. Gradio supplies `element`.
const box = element.querySelector("textarea");

element.querySelector(".fold").onclick = ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true");
box.oninput = () => lagunaChat.typeSystem(box.value);
lagunaChat.watch(() => {
  if (box.value !== lagunaChat.system()) box.value = lagunaChat.system();
});
