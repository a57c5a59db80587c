// All content is made of elements and text nodes. Nothing is ever parsed as HTML.

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

export function quietButton(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, [label]);
}

// Browsers offer the clipboard only over HTTPS and to localhost.
export function copyButton(text) {
  const button = quietButton("Copy", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  });
  button.hidden = !navigator.clipboard;
  return button;
}
